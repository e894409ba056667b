# Arguments of lightning.Trainer. Add others with +trainer.NAME=VALUE.
accelerator: cpu
devices: 1
precision: 32-true
enable_progress_bar: true

# One SLURM task a job. Set hydra.launcher.partition, and gpus_per_node with trainer.accelerator=gpu.
defaults:
  - submitit_slurm

cpus_per_task: 8
mem_gb: 8
timeout_min: 240
max_num_timeout: 30  # How often a job may be requeued at its time limit.

defaults:
  - _self_
  - method: none
  - pruner: none
  - optional tuned: null  # A task's own settings for the chosen pruner.
  - estimator: none
  - generator: none
  - schedule: none
  - data: none
  - trainer: default
  - logger: wandb
  - task: synthetic
  - experiment: null
  - override hydra/sweeper: regrow
  - override hydra/help: regrow
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # The job runs the seeds `seed` to `seed + runs - 1`.
runs: 10
steps: null  # Examples for each seed. Each task has its own default.
data_dir: null  # REGROW_DATA_DIR, or else the user's cache folder.
results_dir: results
kernels: true  # false runs the torch definitions on the CPU, as an accelerator does.
threads: null  # All cores, or a share of them under a local launcher.
checkpoint_seconds: 30
callbacks: {}
supported_methods: null  # A task lists the methods that it can use. null allows any.

hydra:
  output_subdir: null
  run:
    dir: .

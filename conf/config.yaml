defaults:
  - _self_
  - method: prune  # A pruner of units, or a merger, changes this to its usual one.
  - pruner: none
  - optional tuned: null  # A task's own settings for the chosen pruner.
  - estimator: none
  - generator: none
  - growth: none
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
score:  # What the table at the end shows. It is no part of a job, so a rerun can ask something else.
  direction: null  # min or max. By default the metric's name tells.
  also: []
supported_methods: null  # A task lists the methods that it can use. null allows any.

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${results_dir}/sweeps/sweep-${now:%Y%m%d-%H%M%S-%f}

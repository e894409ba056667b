# @package _global_
# Your own LightningModule: task=custom task.module._target_=mine.Net +task.module.ARGUMENT=VALUE
defaults:
  - override /schedule: custom/${method}

runs: 3

task:
  module:
    _target_: ???
  data: ${data}  # data=custom for a LightningDataModule. With none, the module has its own loaders.
  test: true  # Runs trainer.test after the fit, if there are a test_step and a test loader.

trainer:  # Set one of the two limits.
  max_epochs: null
  max_steps: null
  log_every_n_steps: null

score:
  metric: null  # By default the validation loss, or what comes nearest to it.
  last: 0
  plot: []

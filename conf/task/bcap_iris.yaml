# @package _global_
defaults:
  - override /data: iris
  - override /method: merge
  - override /pruner: least_squares
  - override /schedule: epochs

supported_methods: [merge]
runs: 3

task:
  _target_: regrow.tasks.Classifier
  data: ${data}
  hidden: [100]
  activation: relu  # Or sigmoid, tanh, gelu.
  dropout: 0
  input_dropout: 0
  drop_connect: 0
  batch_norm: false
  label_smoothing: 0
  epochs: 200
  log_every: 5
  lr: 0.01
  optimizer:
    _target_: torch.optim.AdamW
    _partial_: true
    weight_decay: 0.01

score:
  metric: validation_error_pct
  last: 0
  also: [test_error_pct, parameters]
  plot: [test_error_pct, parameters]

# @package _global_
defaults:
  - mnist_train
  - _self_
  - override /pruner: dropout
  - override /schedule: steady

steps: 50_000_000

task:
  _name_: mnist_prune
  _target_: regrow.tasks.MnistPrune
  log_every: ${schedule.every}
  log_start: ${schedule.start}
  test_every: 100
  window: 10_000

task_defaults:  # As the searches selected, but for the ideal pruner, which has none.
  activation_decay: 0.99
  gradient_decay: 0.999999
  ideal_decay: 0.99999
  dropout_decay: 0.99999
  dropout_p: 0.005
  signed_decay: 0.999995

callbacks:
  pruner:
    _target_: regrow.callbacks.WeightPruner
    criterion: ${pruner}
    every: ${schedule.every}
    start: ${schedule.start}
    amount: 1

score: {metric: rmse, last: 1, plot: [rmse]}

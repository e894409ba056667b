# @package _global_
defaults:
  - mnist_train
  - _self_
  - override /method: prune
  - override /pruner: dropout
  - override /tuned: mnist_prune/${pruner}
  - override /schedule: steady

supported_methods: [prune]
steps: 50_000_000

task:
  _target_: regrow.tasks.MnistPrune
  log_every: ${schedule.every}
  log_start: ${schedule.start}
  test_every: 100
  window: 10_000

score: {metric: rmse, last: 1, plot: [rmse]}

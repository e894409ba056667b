# @package _global_
# Replacement rate and L2, at the published step size.
defaults:
  - override /task: slow_regression

seed: 0
runs: 10
steps: 1_500_000

hydra:
  sweeper:
    select: true
    arms:
      l2: pruner=none task.l2=0.0001,0.001,0.01,0.03
      contribution: pruner=contribution schedule.rate=0.00001,0.0001,0.001
      adaptable: pruner=adaptable schedule.rate=0.00001,0.0001,0.001
      decorrelated: pruner=adaptable estimator=ideal schedule.rate=0.00001,0.0001,0.001
      refit: pruner=refit schedule.rate=0.00001,0.0001,0.001

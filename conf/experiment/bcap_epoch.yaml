# @package _global_
# Brantley 2016, third analysis: when to prune. It gives no epsilon; 0.01 with no floor is our stand-in.
defaults:
  - override /task: bcap_thyroid
  - override /pruner: bcap

seed: 100
runs: 3

hydra:
  sweeper:
    arms:
      relu, unpruned: task.activation=relu pruner=none +analysis=merges
      relu, from the start: task.activation=relu pruner.epsilon=0.01 pruner.keep=0 schedule.every=50 schedule.start=1
      relu, from halfway: task.activation=relu pruner.epsilon=0.01 pruner.keep=0 schedule.every=50 schedule.start=2500
      relu, default budget: task.activation=relu schedule.every=50 schedule.start=1
      sigmoid, unpruned: task.activation=sigmoid pruner=none +analysis=merges
      sigmoid, from the start: task.activation=sigmoid pruner.epsilon=0.01 pruner.keep=0 schedule.every=50 schedule.start=1
      sigmoid, from halfway: task.activation=sigmoid pruner.epsilon=0.01 pruner.keep=0 schedule.every=50 schedule.start=2500
      sigmoid, default budget: task.activation=sigmoid schedule.every=50 schedule.start=1

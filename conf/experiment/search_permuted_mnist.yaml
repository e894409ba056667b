# @package _global_
# Replacement rate and L2, at the published step size.
defaults:
  - override /task: permuted_mnist

seed: 0
runs: 1
task:
  tasks: 40

hydra:
  sweeper:
    select: true
    arms:
      l2: pruner=none task.l2=0.0003,0.001,0.003
      adaptable: pruner=adaptable schedule.rate=0.00003,0.0001,0.0003,0.001

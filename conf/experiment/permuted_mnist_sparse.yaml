# @package _global_
# The settings of multi-MNIST, with this task's step size.
defaults:
  - override /task: permuted_mnist_sparse

seed: 100
runs: 3
task:
  tasks: 9

hydra:
  sweeper:
    arms:
      ours: pruner=net_worth
      fixed: growth=none
      set: pruner=magnitude growth=random growth.share=0.005 schedule.scope=layer
      rigl: pruner=magnitude growth=gradient growth.steps=256 growth.share=0.04 schedule.scope=layer

# @package _global_
# The search of section 4.2.2 for the new weight criteria.
defaults:
  - override /task: mnist_prune

seed: 0
runs: 4

hydra:
  sweeper:
    select: true
    arms:
      signed: pruner=signed pruner.decay=0.999995,0.999998,0.999999 pruner.curvature=1,2
      unlabelled: pruner=signed pruner.labels=false pruner.decay=0.99998,0.999995 pruner.curvature=1,2
      mixed: pruner=mixed pruner.switch=0.5,0.65,0.8

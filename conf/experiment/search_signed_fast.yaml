# @package _global_
# The same on the schedule of Figure 4.5.
defaults:
  - override /task: mnist_prune

seed: 0
runs: 5
steps: 500_000
schedule:
  every: 100

hydra:
  sweeper:
    select: true
    arms:
      signed: pruner=signed pruner.decay=0.999,0.9999,0.99998 pruner.curvature=2,4,8
      unlabelled: pruner=signed pruner.labels=false pruner.decay=0.999,0.9999,0.99998 pruner.curvature=2,4,8

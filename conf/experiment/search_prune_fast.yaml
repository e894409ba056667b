# @package _global_
# The search of section 4.2.2 on the schedule of Figure 4.5.
defaults:
  - override /task: mnist_prune

seed: 0
runs: 10
steps: 500_000
schedule:
  every: 100

hydra:
  sweeper:
    select: true
    arms:
      activation: pruner=activation pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      gradient: pruner=gradient pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      dropout: pruner=dropout pruner.p=0.01,0.005,0.0025,0.001,0.0005,0.0001 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999

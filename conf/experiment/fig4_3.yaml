# @package _global_
# Shah 2023, Figure 4.3: the dropout rate, each with its own decay.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 10

hydra:
  sweeper:
    arms:
      p=0.01: pruner=dropout pruner.p=0.01 @search_prune.p0.01
      p=0.005: pruner=dropout pruner.p=0.005 @search_prune.p0.005
      p=0.0025: pruner=dropout pruner.p=0.0025 @search_prune.p0.0025
      p=0.001: pruner=dropout pruner.p=0.001 @search_prune.p0.001
      p=0.0005: pruner=dropout pruner.p=0.0005 @search_prune.p0.0005
      p=0.0001: pruner=dropout pruner.p=0.0001 @search_prune.p0.0001

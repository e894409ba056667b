# @package _global_
# Shah 2023, Figure 4.5: a prune every 100 steps.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 50
steps: 500_000
schedule:
  every: 100

hydra:
  sweeper:
    arms:
      random: pruner=random
      magnitude: pruner=magnitude
      activation: pruner=activation @search_prune_fast.activation
      gradient: pruner=gradient @search_prune_fast.gradient
      dropout: pruner=dropout @search_prune_fast.dropout
      dropout, k=8: pruner=dropout @search_prune_fast.dropout pruner.k=8

# @package _global_
# Shah 2023, Figure 4.2: pruning starts after 20 million steps.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 50
steps: 70_000_000
schedule:
  start: 20_000_000

hydra:
  sweeper:
    arms:
      random: pruner=random
      magnitude: pruner=magnitude
      activation: pruner=activation @search_prune.activation
      gradient: pruner=gradient @search_prune.gradient
      dropout: pruner=dropout @search_prune.dropout

# @package _global_
# Shah 2023, Figure 4.1: the five criteria.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 50

hydra:
  sweeper:
    arms:
      random: pruner=random
      magnitude: pruner=magnitude
      activation: pruner=activation @search_prune.activation
      gradient: pruner=gradient @search_prune.gradient
      dropout: pruner=dropout @search_prune.dropout

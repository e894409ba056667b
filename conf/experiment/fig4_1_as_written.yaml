# @package _global_
# Figure 4.1 on centre crops, as the thesis's text has it.
defaults:
  - override /task: mnist_prune_as_written

seed: 100
runs: 10

hydra:
  sweeper:
    arms:
      random: pruner=random
      magnitude: pruner=magnitude
      activation: pruner=activation @search_prune.activation
      gradient: pruner=gradient @search_prune.gradient
      dropout: pruner=dropout @search_prune.dropout

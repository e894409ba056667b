# @package _global_
# The new weight criteria on the run of Figure 4.5.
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
      none: pruner=none
      magnitude: pruner=magnitude
      activation: pruner=activation @search_prune_fast.activation
      gradient: pruner=gradient @search_prune_fast.gradient
      dropout: pruner=dropout @search_prune_fast.dropout
      signed: pruner=signed @search_signed_fast.signed
      signed, no labels: pruner=signed pruner.labels=false @search_signed_fast.unlabelled

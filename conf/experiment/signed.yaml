# @package _global_
# The new weight criteria on the run of Figure 4.1.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 50

hydra:
  sweeper:
    arms:
      none: pruner=none
      magnitude: pruner=magnitude
      activation: pruner=activation @search_prune.activation
      gradient: pruner=gradient @search_prune.gradient
      dropout: pruner=dropout @search_prune.dropout
      signed: pruner=signed @search_signed.signed
      signed, no labels: pruner=signed pruner.labels=false @search_signed.unlabelled
      mixed: pruner=mixed @search_signed.mixed

# @package _global_
# The same settings on a problem that they were not tuned on.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 10
data:
  dataset: FashionMNIST

hydra:
  sweeper:
    arms:
      none: pruner=none
      magnitude: pruner=magnitude
      gradient: pruner=gradient @search_prune.gradient
      dropout: pruner=dropout @search_prune.dropout
      signed: pruner=signed @search_signed.signed
      signed, no labels: pruner=signed pruner.labels=false @search_signed.unlabelled

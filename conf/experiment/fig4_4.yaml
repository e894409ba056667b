# @package _global_
# Shah 2023, Figure 4.4: more forward passes. The text lists no values of k.
defaults:
  - override /task: mnist_prune

seed: 100
runs: 50

hydra:
  sweeper:
    arms:
      k=1: pruner=dropout @search_prune.dropout pruner.k=1
      k=2: pruner=dropout @search_prune.dropout pruner.k=2
      k=4: pruner=dropout @search_prune.dropout pruner.k=4
      k=8: pruner=dropout @search_prune.dropout pruner.k=8

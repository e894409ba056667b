# @package _global_
# Brantley 2016, second analysis: accuracy against size, before any retraining.
defaults:
  - override /task: bcap_mnist

seed: 100
runs: 3

hydra:
  sweeper:
    arms:
      mnist: pruner=none +analysis=merges
      thyroid: task=bcap_thyroid pruner=none +analysis=merges

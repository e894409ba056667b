# @package _global_
# Brantley 2016, first analysis: error and accuracy against the angle.
defaults:
  - override /task: bcap_iris

seed: 100
runs: 10

hydra:
  sweeper:
    arms:
      iris: pruner=none +analysis=merges

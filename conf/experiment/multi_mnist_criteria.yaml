# @package _global_
# Only the criterion differs. All are given the ideal split between the layers, which most could not find.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 200_000
schedule:
  scope: layer
task:
  lr: 0.0055
  output_connections: 2560

hydra:
  sweeper:
    arms:
      random: pruner=random
      magnitude: pruner=magnitude
      activation: pruner=activation pruner.decay=0.9999
      gradient: pruner=gradient pruner.decay=0.9999
      dropout: pruner=dropout pruner.p=0.01 pruner.decay=0.99
      net_worth: pruner=net_worth

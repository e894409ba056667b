# @package _global_
# Our method, for the picture of its wiring.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 800_000

hydra:
  sweeper:
    arms:
      ours: growth=correlation @search_multi_mnist.ours

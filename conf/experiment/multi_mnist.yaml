# @package _global_
# Our method beside the ideal wiring, at the length of the authors' final runs.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 2_000_000

hydra:
  sweeper:
    arms:
      ours: growth=correlation @search_multi_mnist.ours
      ideal: task.wiring=ideal growth=none @search_multi_mnist.ideal

# @package _global_
# The same settings on other problems. With 4 tasks, each changes as often as with 16.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 400_000

hydra:
  sweeper:
    arms:
      ours, 4 tasks: task.tasks=4 task.relabel_every=500 @search_multi_mnist.ours
      ideal, 4 tasks: task.tasks=4 task.relabel_every=500 task.wiring=ideal growth=none @search_multi_mnist.ideal
      ours, fashion: task.dataset=FashionMNIST @search_multi_mnist.ours
      ideal, fashion: task.dataset=FashionMNIST task.wiring=ideal growth=none @search_multi_mnist.ideal

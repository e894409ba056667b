# @package _global_
# The other methods of rewiring, with the settings and the length of their searches.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 400_000

hydra:
  sweeper:
    arms:
      ours: growth=correlation @search_multi_mnist.ours
      continual_set: pruner=activation pruner.decay=0.9999 growth=random growth.newborn=median growth.values=lecun schedule.scope=layer schedule.every=500 @search_multi_mnist.continual_set @search_multi_mnist_rates.continual_set
      rigl: pruner=magnitude growth=gradient growth.steps=256 schedule.scope=layer @search_multi_mnist.rigl @search_multi_mnist_rates.rigl
      set: pruner=magnitude growth=random schedule.scope=layer @search_multi_mnist.set @search_multi_mnist_rates.set
      deep_r: growth=none +baseline=deep_r task.hidden=768 @search_multi_mnist.deep_r @search_multi_mnist_rates.deep_r

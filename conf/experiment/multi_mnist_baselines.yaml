# @package _global_
# Meyer, Freeman and Sutton 2026 give their values at this step. The last three rows have their settings.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 800_000

hydra:
  sweeper:
    arms:
      ours: growth=correlation @search_multi_mnist.ours
      ideal: task.wiring=ideal growth=none @search_multi_mnist.ideal
      continual_set: pruner=activation pruner.decay=0.9999 growth=random growth.newborn=median growth.values=lecun schedule.scope=layer schedule.every=500 @search_multi_mnist.continual_set @search_multi_mnist_rates.continual_set
      rigl: pruner=magnitude growth=gradient growth.steps=256 schedule.scope=layer @search_multi_mnist.rigl @search_multi_mnist_rates.rigl
      set: pruner=magnitude growth=random schedule.scope=layer @search_multi_mnist.set @search_multi_mnist_rates.set
      deep_r: growth=none +baseline=deep_r task.hidden=768 @search_multi_mnist.deep_r @search_multi_mnist_rates.deep_r
      published_set: pruner=magnitude growth=random growth.share=0.005 schedule.scope=layer task.lr=0.0039
      fixed: growth=none task.hidden=768 task.lr=0.0078125
      dense: growth=none task.wiring=dense task.lr=0.0009765625

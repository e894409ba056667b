# @package _global_
# Then how fast each baseline rewires, at its step size.
defaults:
  - override /task: multi_mnist

seed: 0
runs: 1
steps: 400_000

hydra:
  sweeper:
    select: true
    arms:
      set: pruner=magnitude growth=random schedule.scope=layer @search_multi_mnist.set growth.share=0.005,0.02,0.08
      continual_set: pruner=activation pruner.decay=0.9999 growth=random growth.newborn=median growth.values=lecun schedule.scope=layer schedule.every=500 @search_multi_mnist.continual_set growth.share=0.01,0.03
      rigl: pruner=magnitude growth=gradient growth.steps=256 schedule.scope=layer @search_multi_mnist.rigl growth.share=0.01,0.04,0.12
      deep_r: growth=none +baseline=deep_r task.hidden=768 @search_multi_mnist.deep_r callbacks.deep_r.l1=0.0001,0.001

# @package _global_
# Four step sizes for each method. The others' remaining settings are the published ones, or ours where they have none.
defaults:
  - override /task: multi_mnist

seed: 0
runs: 1
steps: 400_000

hydra:
  sweeper:
    select: true
    arms:
      ours: task.lr=0.0028,0.0039,0.0055,0.0078
      ideal: task.wiring=ideal growth=none task.lr=0.0028,0.0039,0.0055,0.0078
      set: pruner=magnitude growth=random schedule.scope=layer growth.share=0.005 task.lr=0.0028,0.0039,0.0055,0.0078
      continual_set: pruner=activation pruner.decay=0.9999 growth=random growth.newborn=median growth.values=lecun schedule.scope=layer schedule.every=500 growth.share=0.01 task.lr=0.0028,0.0039,0.0055,0.0078
      rigl: pruner=magnitude growth=gradient growth.steps=256 schedule.scope=layer growth.share=0.04 task.lr=0.0028,0.0039,0.0055,0.0078
      deep_r: growth=none +baseline=deep_r callbacks.deep_r.every=125 task.hidden=768 task.lr=0.0039,0.0055,0.0078,0.011

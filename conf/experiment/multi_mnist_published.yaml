# @package _global_
# With the settings of Meyer, Freeman and Sutton 2026, who give their values at this step.
defaults:
  - override /task: multi_mnist

seed: 100
runs: 3
steps: 800_000

hydra:
  sweeper:
    arms:
      ideal: task.wiring=ideal growth=none task.lr=0.0039
      set: pruner=magnitude growth=random growth.share=0.005 schedule.scope=layer task.lr=0.0039
      fixed: growth=none task.hidden=768 task.lr=0.0078125
      dense: growth=none task.wiring=dense task.lr=0.0009765625

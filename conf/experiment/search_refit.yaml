# @package _global_
# The search of section 6.2 for refit and the screened generator.
defaults:
  - override /task: synthetic

seed: 0
runs: 5
steps: 5_000_000

hydra:
  sweeper:
    select: true
    arms:
      refit: pruner=refit task.lr=0.01,0.005,0.003,0.001,0.0005
      screened: pruner=refit generator=screened task.lr=0.01,0.005,0.003,0.001,0.0005
      high_refit: task.features=50 task.teacher_features=25 pruner=refit task.lr=0.01,0.005,0.003,0.001,0.0005
      high_screened: task.features=50 task.teacher_features=25 pruner=refit generator=screened task.lr=0.01,0.005,0.003,0.001,0.0005

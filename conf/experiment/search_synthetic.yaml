# @package _global_
# Shah 2023, section 6.2: step size and L2, by the error in the last million steps.
defaults:
  - override /task: synthetic

seed: 0
runs: 10
steps: 5_000_000

hydra:
  sweeper:
    select: true
    arms:
      none: estimator=none task.lr=0.05,0.01,0.008,0.005,0.003,0.001,0.0005,0.0003,0.0001,0.00005,0.00001
      l2: estimator=none task.lr=0.05,0.01,0.008,0.005,0.003,0.001,0.0005,0.0003,0.0001,0.00005,0.00001 task.l2=0.5,0.1,0.05,0.01,0.005,0.001,0.0005,0.0001,0.00005
      random: estimator=random task.lr=0.05,0.01,0.008,0.005,0.003,0.001,0.0005,0.0003,0.0001,0.00005,0.00001
      ideal: estimator=ideal task.lr=0.05,0.01,0.008,0.005,0.003,0.001,0.0005,0.0003,0.0001,0.00005,0.00001
      high_none: task.features=50 task.teacher_features=25 estimator=none task.lr=0.05,0.01,0.008,0.005,0.003,0.001,0.0005,0.0003,0.0001,0.00005,0.00001
      high_ideal: task.features=50 task.teacher_features=25 estimator=ideal task.lr=0.05,0.01,0.008,0.005,0.003,0.001,0.0005,0.0003,0.0001,0.00005,0.00001

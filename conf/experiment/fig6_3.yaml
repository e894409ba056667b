# @package _global_
# Shah 2023, Figure 6.3: a learner of high capacity.
defaults:
  - override /task: synthetic

seed: 100
runs: 30
task:
  features: 50
  teacher_features: 25

hydra:
  sweeper:
    arms:
      none: estimator=none
      ideal: estimator=ideal

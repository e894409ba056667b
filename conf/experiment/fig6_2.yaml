# @package _global_
# Shah 2023, Figure 6.2: a learner of low capacity, at the published step size.
defaults:
  - override /task: synthetic

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: estimator=none
      l2: estimator=none task.l2=0.01
      random: estimator=random
      ideal: estimator=ideal

# @package _global_
# Figure 6.2 as the thesis's text has it.
defaults:
  - override /task: synthetic_as_written

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: estimator=none
      l2: estimator=none task.l2=0.01
      random: estimator=random
      ideal: estimator=ideal

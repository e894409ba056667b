# @package _global_
# Figure 6.2 as the thesis's text has it. The learner cannot fit a raw teacher's mean, so a centred one is shown too.
defaults:
  - override /task: synthetic_as_written

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: estimator=none
      ideal: estimator=ideal
      none, centred: estimator=none task.teacher=centred
      ideal, centred: estimator=ideal task.teacher=centred

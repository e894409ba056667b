# @package _global_
# Shah 2023, Figure 6.5: the decorrelator is switched off after a million steps.
defaults:
  - override /task: synthetic

seed: 100
runs: 30
task:
  teacher_features: 500

hydra:
  sweeper:
    arms:
      none: estimator=none
      ideal: estimator=ideal
      ideal, then off: estimator=ideal decorrelator.stop=1_000_000

# @package _global_
# The low-capacity settings on a teacher that they were not tuned on.
defaults:
  - override /task: synthetic

seed: 100
runs: 10
task:
  teacher_features: 50

hydra:
  sweeper:
    arms:
      none: estimator=none @search_synthetic.none
      ideal: estimator=ideal @search_synthetic.ideal
      refit: pruner=refit @search_refit.refit
      screened: pruner=refit generator=screened @search_refit.screened

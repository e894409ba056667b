# @package _global_
# The same at high capacity. Refit keeps its setting from low capacity.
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
      none: estimator=none @search_synthetic.high_none
      ideal: estimator=ideal @search_synthetic.high_ideal
      refit: pruner=refit @search_refit.refit
      screened: pruner=refit generator=screened @search_refit.high_screened

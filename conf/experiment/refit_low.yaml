# @package _global_
# Refit and the screened generator at low capacity. Each method has its own best step size.
defaults:
  - override /task: synthetic

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: estimator=none @search_synthetic.none
      ideal: estimator=ideal @search_synthetic.ideal
      refit: pruner=refit @search_refit.refit
      screened: pruner=refit generator=screened @search_refit.screened

# @package _global_
# Figure 6.2 with each method's own best step size.
defaults:
  - override /task: synthetic

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: estimator=none @search_synthetic.none
      l2: estimator=none @search_synthetic.l2
      random: estimator=random @search_synthetic.random
      ideal: estimator=ideal @search_synthetic.ideal

# @package _global_
# Dohare et al. 2024, slowly changing regression: does decorrelation, or refit, improve on continual backprop?
defaults:
  - override /task: slow_regression

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: pruner=none
      none, linear: pruner=none task.hidden=[]
      l2: pruner=none @search_slow_regression.l2
      contribution: pruner=contribution @search_slow_regression.contribution
      adaptable: pruner=adaptable @search_slow_regression.adaptable
      adaptable, decorrelated: pruner=adaptable estimator=ideal @search_slow_regression.decorrelated
      refit: pruner=refit @search_slow_regression.refit

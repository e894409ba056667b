# @package _global_
# Dohare et al. 2024, permuted MNIST. The decorrelator shares continual backprop's best rate. Refit, whose events
# are costly, keeps the default.
defaults:
  - override /task: permuted_mnist

seed: 100
runs: 3

hydra:
  sweeper:
    arms:
      none: pruner=none
      l2: pruner=none @search_permuted_mnist.l2
      adaptable: pruner=adaptable @search_permuted_mnist.adaptable
      adaptable, decorrelated: pruner=adaptable estimator=ideal @search_permuted_mnist.adaptable
      refit: pruner=refit

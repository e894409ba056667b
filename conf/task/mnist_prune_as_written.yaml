# @package _global_
# The thesis's text, where it differs from the experiments behind its figures.
defaults:
  - mnist_prune
  - _self_

data:
  shrink: crop

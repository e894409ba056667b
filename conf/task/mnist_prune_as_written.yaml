# @package _global_
# The thesis's text, where it differs from the experiments behind its figures.
defaults:
  - mnist_prune
  - _self_

task:
  _name_: mnist_prune_as_written

data:
  shrink: crop

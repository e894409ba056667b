# @package _global_
# As search_permuted_mnist selected.
task:
  lr: 0.001
  l2: 0.003

optimizer:
  every: 500
  first_gain: 4
  first_l2: 0.009

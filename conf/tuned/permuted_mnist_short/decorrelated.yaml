# @package _global_
# As search_permuted_mnist_short selected.
task:
  lr: 0.002
  l2: 0.015

optimizer:
  first_gain: 2
  first_l2: 0.03

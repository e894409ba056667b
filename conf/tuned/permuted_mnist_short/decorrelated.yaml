# @package _global_
# The task's keys are as search_permuted_mnist_short selected.
task:
  lr: 0.002
  l2: 0.01

optimizer:
  every: 250
  decay: 0.7
  max_gain: 10
  first_gain: 2
  first_l2: 0.03

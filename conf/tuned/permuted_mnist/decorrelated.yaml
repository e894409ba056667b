# @package _global_
# The task's keys are as search_permuted_mnist selected.
task:
  lr: 0.001
  l2: 0.003

optimizer:
  every: 500
  decay: 0.9
  max_gain: 10
  first_gain: 3.5
  first_l2: 0.007

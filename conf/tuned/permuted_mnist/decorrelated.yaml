# @package _global_
# Chosen on seed 0.
task:
  lr: 0.001
  l2: 0.002

optimizer:
  every: 500
  max_gain: 10
  anneal: 0.7
  first_gain: 3.5
  first_l2: 0.007

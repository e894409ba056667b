# @package _global_
# Chosen on seed 0.
task:
  lr: 0.001
  l2: 0.01

optimizer:
  every: 250
  decay: 0.7
  max_gain: 10
  anneal: 0.7
  first_gain: 2
  first_l2: 0.03

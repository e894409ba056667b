# @package _global_
# Chosen on seeds 0 to 9.
task:
  lr: 0.004
  l2: 0.003

optimizer:
  rank: 4
  every: 4000

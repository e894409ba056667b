# @package _global_
# As published.
task:
  lr: 0.0001

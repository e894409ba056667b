# @package _global_
# Shrinks the update along the leading directions of each layer's inputs.
optimizer:
  _target_: regrow.optimizers.Decorrelated
  rank: 12
  every: 100
  decay: 0.5
  max_gain: 2
  anneal: 0
  first_gain: 1
  first_l2: 0

callbacks:
  optimizer: ${optimizer}

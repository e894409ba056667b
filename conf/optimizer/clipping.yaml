# @package _global_
# Clamps the weights to bound / sqrt(fan-in).
optimizer:
  _target_: regrow.optimizers.WeightClipping
  bound: 2

callbacks:
  optimizer: ${optimizer}

# @package _global_
# Weight decay with noise.
optimizer:
  _target_: regrow.optimizers.ShrinkAndPerturb
  shrink: 0.01
  sigma: 0.05

callbacks:
  optimizer: ${optimizer}

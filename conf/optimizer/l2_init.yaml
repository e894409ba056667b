# @package _global_
# Pulls the weights towards their first values.
optimizer:
  _target_: regrow.optimizers.L2Init
  strength: 0.01

callbacks:
  optimizer: ${optimizer}

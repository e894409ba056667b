# @package _global_
# Noisy SGD that spares the useful weights.
optimizer:
  _target_: regrow.optimizers.UPGD
  decay: 0.9999
  shrink: 0.01
  sigma: 0.1

callbacks:
  optimizer: ${optimizer}

# @package _global_
# For the plasticity tasks. Your own module configures torch.optim.Adam itself.
optimizer:
  _target_: regrow.optimizers.Adam
  betas: [0.9, 0.999]
  eps: 1e-8

callbacks:
  optimizer: ${optimizer}

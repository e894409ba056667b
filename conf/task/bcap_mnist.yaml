# @package _global_
defaults:
  - bcap_iris
  - _self_
  - override /data: mnist
  - override /tuned: bcap_mnist/${pruner}

task:
  hidden: [800, 800]
  dropout: 0.1
  input_dropout: 0.3
  batch_norm: true
  label_smoothing: 0.1
  epochs: 40
  log_every: 1
  lr: 0.1
  optimizer:
    _target_: torch.optim.SGD
    fused: true
    momentum: 0.9
    weight_decay: 0.0005

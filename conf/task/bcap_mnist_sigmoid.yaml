# @package _global_
# Under the SGD of bcap_mnist, sigmoid units stay in their linear range.
defaults:
  - bcap_iris
  - _self_
  - override /data: mnist

task:
  hidden: [800, 800]
  activation: sigmoid
  dropout: 0.1
  input_dropout: 0.2
  batch_norm: true
  label_smoothing: 0.1
  epochs: 40
  log_every: 1
  lr: 0.03
  optimizer:
    fused: true
    weight_decay: 0

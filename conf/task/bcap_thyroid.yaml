# @package _global_
defaults:
  - bcap_iris
  - _self_
  - override /data: thyroid

task:
  epochs: 5000
  log_every: 50

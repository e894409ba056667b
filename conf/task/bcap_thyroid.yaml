# @package _global_
defaults:
  - bcap_iris
  - _self_
  - override /data: thyroid

task:
  _name_: bcap_thyroid
  epochs: 5000
  log_every: 50

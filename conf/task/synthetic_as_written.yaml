# @package _global_
# The thesis's text, where it differs from the experiments behind its figures.
defaults:
  - synthetic
  - _self_

task:
  input_limit: 1
  teacher: raw

decorrelator:
  extra: true

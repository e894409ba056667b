# @package _global_
# The thesis's text, where it differs from the experiments behind its figures.
defaults:
  - synthetic
  - _self_

task:
  _name_: synthetic_as_written
  input_limit: 1
  teacher: raw

decorrelator:
  extra: true

# @package _global_
# Selective weight reinitialisation: +baseline=swr.
defaults:
  - override /pruner: none

callbacks:
  swr:
    _target_: regrow.callbacks.Reinitializer
    every: 2048
    threshold: 0.0001
    steps: 30  # The examples before an event whose gradients stand for the source's batch.

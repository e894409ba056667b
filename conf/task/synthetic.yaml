# @package _global_
defaults:
  - override /method: replace
  - override /pruner: activation
  - override /generator: random
  - override /schedule: rounds

supported_methods: [replace]
steps: 20_000_000
runs: 4  # Keeps the bare command short.

task:
  _target_: regrow.tasks.Synthetic
  features: 25
  teacher_features: 100
  inputs: 5
  input_limit: 10
  teacher: standardised  # Or centred, or raw.
  lr: 0.01
  l2: 0
  normaliser_decay: 0.999
  variance_floor: 0.001
  correlations: true  # The metric correlated_pct, which is quadratic in the features.
  maturity: 100_000
  log_every: 10_000
  window: 10_000

callbacks:
  pruner:
    newborn: median

score: {metric: mse, last: 0.2, plot: [mse, correlated_pct]}

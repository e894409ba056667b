# @package _global_
# slow_regression, on a sparse learner whose weights are rewired.
defaults:
  - override /method: prune
  - override /pruner: net_worth
  - override /growth: correlation
  - override /schedule: swaps

supported_methods: [prune]
steps: 3_000_000

task:
  _target_: regrow.tasks.SlowRegression
  slow_bits: 15
  fast_bits: 5
  flip_every: 10_000
  flip_one: true  # false redraws all the slow bits.
  target_units: 100
  log_every: 10_000
  hidden: [50]
  lr: 0.01
  activation: relu  # Or tanh, sigmoid.
  l2: 0
  window: 2000
  connections: 300

score: {metric: mse, last: 0.2, plot: [mse, dead_pct, weight_size, effective_rank]}

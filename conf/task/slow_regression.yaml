# @package _global_
defaults:
  - /optimizer: sgd
  - _self_
  - optional /tuned@_global_: slow_regression/${optimizer}
  - override /method: replace
  - override /pruner: contribution
  - override /generator: random
  - override /schedule: continual

supported_methods: [replace]
steps: 3_000_000

task:
  _target_: regrow.tasks.SlowRegression
  slow_bits: 15
  fast_bits: 5
  flip_every: 10_000
  flip_one: true  # false redraws all the slow bits.
  target_units: 100
  log_every: 10_000
  hidden: [5]  # [] is the linear learner, for pruner=none.
  lr: 0.01
  activation: relu  # Or tanh, sigmoid.
  l2: 0
  window: 2000

callbacks:
  pruner:
    rate: ${oc.select:schedule.rate,null}
    maturity: ${oc.select:schedule.maturity,0}

score: {metric: mse, last: 0.2, plot: [mse, dead_pct, weight_size, effective_rank]}

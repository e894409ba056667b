# @package _global_
defaults:
  - /optimizer: sgd
  - _self_
  - optional /tuned@_global_: permuted_mnist/${optimizer}
  - override /method: replace
  - override /pruner: contribution
  - override /generator: random
  - override /schedule: continual

supported_methods: [replace]
runs: 3

task:
  _target_: regrow.tasks.PermutedMnist
  data_dir: ${data_dir}
  tasks: 120
  hidden: [100, 100, 100]
  lr: 0.003
  activation: relu  # Or tanh, sigmoid.
  l2: 0
  window: 2000

callbacks:
  pruner:
    rate: ${oc.select:schedule.rate,null}
    maturity: ${oc.select:schedule.maturity,0}

score: {metric: error_pct, last: 0.2, plot: [accuracy_pct, dead_pct, weight_size, effective_rank]}

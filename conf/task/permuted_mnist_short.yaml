# @package _global_
# The benchmark of Elsayed and Mahmood 2024.
defaults:
  - /optimizer: sgd
  - _self_
  - optional /tuned@_global_: permuted_mnist_short/${optimizer}
  - override /method: replace
  - override /generator: random
  - override /schedule: continual

supported_methods: [replace]
runs: 3

task:
  _target_: regrow.tasks.PermutedMnist
  data_dir: ${data_dir}
  tasks: 200
  task_length: 5000
  permute: pixels  # Or labels.
  centred: true  # Pixels from -1 to 1.
  hidden: [300, 150]
  init: torch  # Or kaiming.
  lr: 0.001
  activation: relu  # Or tanh, sigmoid.
  l2: 0
  window: 1000

callbacks:
  pruner:
    rate: ${oc.select:schedule.rate,null}
    maturity: ${oc.select:schedule.maturity,0}

score: {metric: accuracy_pct, last: 1, plot: [accuracy_pct, dead_pct, weight_size, effective_rank]}

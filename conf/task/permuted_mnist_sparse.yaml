# @package _global_
# permuted_mnist, on a sparse learner whose weights are rewired.
defaults:
  - override /method: prune
  - override /pruner: net_worth
  - override /growth: correlation
  - override /schedule: swaps

supported_methods: [prune]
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
  connections: 6400

score: {metric: error_pct, last: 0.2, plot: [accuracy_pct, dead_pct, weight_size, effective_rank]}

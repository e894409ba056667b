# @package _global_
defaults:
  - override /method: prune
  - override /pruner: net_worth
  - override /growth: correlation
  - override /tuned: multi_mnist/${pruner}_${growth}
  - override /schedule: swaps

supported_methods: [prune]
runs: 3
steps: 200_000

task:
  _target_: regrow.tasks.MultiMnist
  data_dir: ${data_dir}
  dataset: MNIST  # Or FashionMNIST.
  tasks: 16
  wiring: random  # Or ideal, dense. With growth=none it stays as it starts.
  connections: null  # 12,704 for each task, as in the ideal wiring with 16 units a task.
  hidden: null  # 16 for each task, or what the budget allows in the ideal or the dense wiring.
  output_connections: null  # Of a random wiring at the start. By default their Erdos-Renyi share.
  lr: ${oc.select:tuned.lr,0.00390625}  # As published, unless the method has its own.
  relabel_every: 125
  block: 1000
  log_every: 5000
  window: 500

score: {metric: accuracy_pct, last: 0.25, also: [purity, output_connections], plot: [accuracy_pct, purity]}

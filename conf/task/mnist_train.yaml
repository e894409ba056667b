# @package _global_
defaults:
  - override /data: even_odd
  - override /method: none

supported_methods: [none]

task:
  _target_: regrow.tasks.MnistTrain
  data: ${data}
  hidden: [20, 20, 20, 20, 20]
  epochs: 20
  batch_size: 16
  lr: 0.05
  networks:
    _target_: regrow.jobs.networks.NetworkCache
    results_dir: ${results_dir}

score: {metric: test_rmse, last: 0, plot: [rmse, test_error_pct]}

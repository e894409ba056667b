# @package _global_
# Shrinks a Hugging Face model, with no training. It needs the extra `transformers`.
defaults:
  - override /method: merge
  - override /pruner: least_squares
  - override /schedule: epochs

supported_methods: [merge]
runs: 1  # A seed only picks the calibration data.

task:
  _target_: regrow.tasks.Pretrained
  model: ???  # Its name on the hub, or its folder.
  calibration_file: ???  # Running text, or a .tsv, .csv or .jsonl table. `steps` of its sequences or rows are used.
  test_file: ???
  test_size: null  # 32 sequences, or all rows.
  length: 256
  columns: null  # A table's column of text, or the two of a pair.

score:
  metric: null  # perplexity, or accuracy_pct.
  last: 0
  also: [parameters]
  plot: []
  x: parameters

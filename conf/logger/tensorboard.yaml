tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: null  # By default, the job's folder.
  default_hp_metric: false

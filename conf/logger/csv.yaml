csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: null  # By default, the job's folder.

# What is null here is left to wandb's own settings and environment variables.
online: null  # Offline, unless WANDB_MODE says otherwise.
project: null  # WANDB_PROJECT, or else regrow.
entity: null
group: null  # WANDB_RUN_GROUP, or else the sweep.

wandb:  # Add any argument of WandbLogger or wandb.init, as in +logger.wandb.tags=[pilot].
  _target_: regrow.jobs.tracking.Wandb
  online: ${logger.online}
  project: ${logger.project}
  entity: ${logger.entity}
  group: ${logger.group}

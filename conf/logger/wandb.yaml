_name_: wandb
_target_: regrow.jobs.tracking.Wandb
online: false
project: regrow
entity: null
group: null  # By default, the sweep.

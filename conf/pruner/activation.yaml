_name_: activation
_target_: regrow.criteria.Activation
decay: ${oc.select:task_defaults.activation_decay,0.999}

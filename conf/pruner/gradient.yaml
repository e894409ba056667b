_name_: gradient
_target_: regrow.criteria.Gradient
decay: ${oc.select:task_defaults.gradient_decay,0.999}

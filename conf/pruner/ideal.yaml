_name_: ideal
_target_: regrow.criteria.Ideal
decay: ${oc.select:task_defaults.ideal_decay,0.999}

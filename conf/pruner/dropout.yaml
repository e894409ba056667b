_name_: dropout
_target_: regrow.criteria.Dropout
p: ${oc.select:task_defaults.dropout_p,0.01}
decay: ${oc.select:task_defaults.dropout_decay,0.999}
k: 1

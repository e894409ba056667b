_name_: mixed
_target_: regrow.criteria.Mixed
switch: 0.5  # The sparsity at which the dropout pruner takes over.
gradient_decay: ${oc.select:task_defaults.gradient_decay,0.999}
decay: ${oc.select:task_defaults.dropout_decay,0.999}
p: ${oc.select:task_defaults.dropout_p,0.01}
k: 1

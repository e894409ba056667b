_name_: signed
_target_: regrow.criteria.Signed
decay: ${oc.select:task_defaults.signed_decay,0.999}
curvature: 2
labels: true  # false: the targets are the unpruned network's outputs.

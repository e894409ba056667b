_target_: regrow.criteria.Signed
decay: 0.999
curvature: 2
labels: true  # false: the targets are the unpruned network's outputs.

_name_: gradient
_target_: regrow.criteria.Gradient
decay: 0.999

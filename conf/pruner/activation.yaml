_name_: activation
_target_: regrow.criteria.Activation
decay: 0.999

_target_: regrow.criteria.Activation
decay: 0.999

_target_: regrow.criteria.Gradient
decay: 0.999

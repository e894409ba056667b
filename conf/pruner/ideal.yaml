_target_: regrow.criteria.Ideal
decay: 0.999

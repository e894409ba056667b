_target_: regrow.criteria.Magnitude

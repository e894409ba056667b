_target_: regrow.criteria.Random

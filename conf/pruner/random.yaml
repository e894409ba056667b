_name_: random
_target_: regrow.criteria.Random

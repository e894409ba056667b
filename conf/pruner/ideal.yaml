_name_: ideal
_target_: regrow.criteria.Ideal
decay: 0.999

_name_: magnitude
_target_: regrow.criteria.Magnitude

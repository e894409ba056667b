_name_: adaptable
_target_: regrow.criteria.Adaptable
decay: 0.99

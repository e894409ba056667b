_name_: contribution
_target_: regrow.criteria.Contribution
decay: 0.99

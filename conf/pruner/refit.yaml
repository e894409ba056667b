_name_: refit
_target_: regrow.criteria.Refit
decay: 0.999
ridge: 0.001

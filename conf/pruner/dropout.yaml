_target_: regrow.criteria.Dropout
p: 0.01
decay: 0.999
k: 1

_target_: regrow.estimators.AllPairs
decay: 0.999
threshold: 0.85

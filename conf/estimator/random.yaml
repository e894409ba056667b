_target_: regrow.estimators.RandomPairs
pairs: 25
every: 5000
decay: 0.999
threshold: 0.85

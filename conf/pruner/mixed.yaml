_target_: regrow.criteria.Mixed
switch: 0.5  # The sparsity at which the dropout pruner takes over.
gradient_decay: 0.999
decay: 0.999
p: 0.01
k: 1

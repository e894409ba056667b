# @package _global_
# Removes the weights that `pruner` scores lowest.
method: prune

callbacks:
  pruner:
    _target_: regrow.callbacks.WeightPruner
    criterion: ${pruner}
    every: ${oc.select:schedule.every,null}
    start: ${oc.select:schedule.start,null}
    amount: 1
    growth: ${growth}

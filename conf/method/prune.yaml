# @package _global_
# Removes the weights that `pruner` scores lowest.
method: prune

callbacks:
  pruner:
    _target_: regrow.callbacks.WeightPruner
    criterion: ${pruner}
    every: ${schedule.every}
    start: ${schedule.start}
    amount: 1

# @package _global_
# Merges the units that `pruner` finds redundant.
method: merge

callbacks:
  pruner:
    _target_: regrow.callbacks.BCAP
    merger: ${pruner}
    every: ${schedule.every}
    start: ${schedule.start}

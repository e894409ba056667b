# @package _global_
# Replaces the units that `pruner` scores lowest with new ones from `generator`.
defaults:
  - _self_
  - optional /decorrelation@_global_: ${estimator}

method: replace

decorrelator:  # Runs if an estimator is chosen.
  _target_: regrow.callbacks.Decorrelator
  estimator: ${estimator}
  share: 0.05
  extra: false  # true: its share comes on top of the schedule's.
  stop: null  # The last step at which it acts.

callbacks:
  pruner:
    _target_: regrow.callbacks.GenerateAndTest
    criterion: ${pruner}
    generator: ${generator}
    every: ${oc.select:schedule.every,20_000}
    start: ${oc.select:schedule.start,null}
    share: ${oc.select:schedule.share,0.2}
  estimator: ${decorrelator}

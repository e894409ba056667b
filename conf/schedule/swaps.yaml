# @package _global_
# At a fixed budget: `growth` swaps weights, and none is lost.
schedule:
  _name_: swaps
  every: 1000
  start: null  # Steps before the first event. By default, `every`.
  amount: 0
  scope: adaptive  # Or layer, which keeps each layer's count, or global.

callbacks:
  pruner:
    amount: ${schedule.amount}
    scope: ${schedule.scope}

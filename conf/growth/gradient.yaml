defaults:
  - random
  - _self_

_target_: regrow.generators.GradientGrowth
steps: 1  # The gradient is summed over this many steps before an event.

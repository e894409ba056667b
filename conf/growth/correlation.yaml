# Where a weight's input has kept correlating with the error at its output, whatever the sign.
defaults:
  - gradient
  - _self_

_target_: regrow.generators.CorrelationGrowth
steps: 500
decay: 0.95  # Of the trace, for each event.
newborn: median

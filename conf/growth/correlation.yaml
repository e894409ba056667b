_target_: regrow.generators.CorrelationGrowth
share: 0.04  # Of the remaining weights, swapped at each event.
steps: 256  # The correlation is taken over this many steps before an event.
decay: 0.95  # Of its trace, for each event.
newborn: median
values: zero

# @package _global_
# In optimizer steps. schedule=continual replaces at a rate instead.
schedule:
  _name_: rounds
  every: 100
  start: null  # Steps before the first event. By default, `every`.
  share: 0.2  # Of each layer's units, replaced at each event.
  maturity: 0  # The age at which a unit can go.

callbacks:
  pruner:
    maturity: ${schedule.maturity}

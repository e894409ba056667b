# @package _global_
# Continual backprop's schedule.
schedule:
  _name_: continual
  rate: 0.0001  # Replacements for each mature unit and step. Fractions carry over.
  maturity: 100

callbacks:
  pruner:
    rate: ${schedule.rate}
    maturity: ${schedule.maturity}

# Continual backprop's schedule.
_name_: continual
rate: 0.0001  # Replacements for each mature unit and step. Fractions carry over.
maturity: 100

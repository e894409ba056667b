defaults:
  - override /method@_global_.method: replace  # Unless the task or the command line has another.

_target_: regrow.criteria.Contribution
decay: 0.99

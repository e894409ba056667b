defaults:
  - override /method@_global_.method: replace  # Unless the task or the command line has another.

_target_: regrow.criteria.Activity
decay: 0.99

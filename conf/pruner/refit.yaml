defaults:
  - override /method@_global_.method: replace  # Unless the task or the command line has another.

_target_: regrow.criteria.Refit
decay: 0.999
ridge: 0.001

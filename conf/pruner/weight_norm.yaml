defaults:
  - override /method@_global_.method: merge

_target_: regrow.merging.WeightNorm
widths: null
share: null
of: units

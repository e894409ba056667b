defaults:
  - override /method@_global_.method: merge

_target_: regrow.merging.Grouped
budget: 0.001  # This key and the next five are those of least_squares.
epsilon: null
widths: null
share: null
of: units
keep: 0.1
angle: null  # A fixed threshold in degrees, in place of the search.
opposite: false
centred: false

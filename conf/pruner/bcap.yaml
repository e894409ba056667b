defaults:
  - least_squares
  - _self_

_target_: regrow.merging.Grouped
budget: 0.001
angle: null  # A fixed threshold in degrees, in place of the search.
opposite: false
centred: false

defaults:
  - least_squares
  - _self_

_name_: bcap
_target_: regrow.merging.Grouped
angle: null  # A fixed threshold in degrees, in place of the search.
opposite: false
centred: false

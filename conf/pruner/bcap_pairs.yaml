defaults:
  - bcap
  - _self_

_target_: regrow.merging.Pairwise

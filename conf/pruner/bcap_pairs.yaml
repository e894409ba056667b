defaults:
  - bcap
  - _self_

_name_: bcap_pairs
_target_: regrow.merging.Pairwise

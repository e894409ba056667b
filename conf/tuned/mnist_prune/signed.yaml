# @package pruner
# As search_signed selected.
decay: 0.999999
curvature: 1

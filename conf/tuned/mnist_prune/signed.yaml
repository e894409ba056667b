# @package pruner
# As search_signed selected.
decay: 0.999995

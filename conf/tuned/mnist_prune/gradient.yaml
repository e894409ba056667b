# @package pruner
# As search_prune selected.
decay: 0.999999

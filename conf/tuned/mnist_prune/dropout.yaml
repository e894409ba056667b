# @package pruner
# As search_prune selected.
p: 0.005
decay: 0.99999

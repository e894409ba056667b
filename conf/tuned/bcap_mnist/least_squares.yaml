# @package pruner
# The largest of 0.0001, 0.001 and 0.003 that left the validation error of seed 0 as it was.
budget: 0.001

# @package pruner
# No search covers this pruner. It has the decay of the dropout pruner.
decay: 0.99999

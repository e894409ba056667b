# @package pruner
# As search_prune selected for the gradient and dropout pruners.
gradient_decay: 0.999999
decay: 0.99999
p: 0.005

# @package task
lr: 0.00390625  # As published.

# @package _global_
# ReDo's schedule.
schedule:
  _name_: threshold
  every: 1000
  threshold: 0.1  # Units go whose utility is at most this share of their layer's mean.

callbacks:
  pruner:
    threshold: ${schedule.threshold}

# @package _global_
# ReDo: +baseline=redo.
defaults:
  - override /pruner: activity
  - override /schedule: threshold

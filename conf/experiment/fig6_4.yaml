# @package _global_
# Shah 2023, Figure 6.4: the number of random pairs.
defaults:
  - override /task: synthetic

seed: 100
runs: 30

hydra:
  sweeper:
    arms:
      none: estimator=none
      n=3: estimator=random estimator.pairs=3
      n=6: estimator=random estimator.pairs=6
      n=9: estimator=random estimator.pairs=9
      n=15: estimator=random estimator.pairs=15
      n=21: estimator=random estimator.pairs=21
      n=30: estimator=random estimator.pairs=30
      n=150: estimator=random estimator.pairs=150
      n=300: estimator=random estimator.pairs=300
      ideal: estimator=ideal

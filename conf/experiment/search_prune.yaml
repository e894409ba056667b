# @package _global_
# Shah 2023, section 4.2.2: decay and p, by the RMSE over the whole run. The arms for single p share their jobs.
defaults:
  - override /task: mnist_prune

seed: 0
runs: 10

hydra:
  sweeper:
    select: true
    arms:
      activation: pruner=activation pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      gradient: pruner=gradient pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      dropout: pruner=dropout pruner.p=0.01,0.005,0.0025,0.001,0.0005,0.0001 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      p0.01: pruner=dropout pruner.p=0.01 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      p0.005: pruner=dropout pruner.p=0.005 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      p0.0025: pruner=dropout pruner.p=0.0025 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      p0.001: pruner=dropout pruner.p=0.001 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      p0.0005: pruner=dropout pruner.p=0.0005 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999
      p0.0001: pruner=dropout pruner.p=0.0001 pruner.decay=0.99,0.999,0.9999,0.99999,0.999999

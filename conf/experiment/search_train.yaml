# @package _global_
# Shah 2023, section 4.2.1: batch size and step size, by the final test error.
defaults:
  - override /task: mnist_train

seed: 0
runs: 10

hydra:
  sweeper:
    select: true
    arms:
      sgd: task.batch_size=16,64,128 task.lr=0.1,0.05,0.025,0.0125,0.00625,0.003125,0.0015625,0.00078125,0.000390625,0.0001953125,0.00009765625,0.000048828125

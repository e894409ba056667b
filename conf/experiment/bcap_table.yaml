# @package _global_
# Brantley 2016, the MNIST table: one recipe and training budget for all, with the merge halfway.
defaults:
  - override /task: bcap_mnist

seed: 100
runs: 3

hydra:
  sweeper:
    arms:
      sigmoid: pruner=none task.activation=sigmoid task.dropout=0 task.input_dropout=0
      sigmoid, dropout: pruner=none task.activation=sigmoid
      relu, dropconnect: pruner=none task.dropout=0 task.drop_connect=0.1
      relu, dropout: pruner=none +analysis=merges
      bcap: pruner=bcap pruner.widths=[795,509] schedule.start=20
      least_squares: pruner=least_squares pruner.widths=[480,280] schedule.start=20

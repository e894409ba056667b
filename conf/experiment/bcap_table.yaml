# @package _global_
# Brantley 2016, the MNIST table: one recipe for each activation. The last arm's 70 epochs take as many multiply-adds
# as 40 of the unpruned network.
defaults:
  - override /task: bcap_mnist

seed: 100
runs: 3

hydra:
  sweeper:
    arms:
      sigmoid: task=bcap_mnist_sigmoid pruner=none task.dropout=0 task.input_dropout=0
      sigmoid, dropout: task=bcap_mnist_sigmoid pruner=none
      relu, dropconnect: pruner=none task.dropout=0 task.drop_connect=0.1
      relu, dropout: pruner=none +analysis=merges
      bcap: pruner=bcap pruner.widths=[795,509] schedule.start=20
      least_squares: pruner=least_squares pruner.share=0.6 pruner.of=parameters schedule.start=20 task.epochs=70

# @package _global_
# Three step sizes by three values of the method's main setting. Each grid is placed so that its centre is best.
defaults:
  - override /task: permuted_mnist_short

seed: 0
runs: 1
task:
  tasks: 100  # After 40, SGD has hardly lost plasticity.

score: {last: 0.5}

hydra:
  sweeper:
    select: true
    arms:
      sgd: task.lr=0.0003,0.001,0.003
      adam: optimizer=adam task.lr=0.00003,0.0001,0.0003
      l2: task.lr=0.0003,0.001,0.003 task.l2=0.001,0.003,0.01
      l2_init: optimizer=l2_init task.lr=0.001,0.003,0.01 optimizer.strength=0.003,0.01,0.03
      shrink_perturb: optimizer=shrink_perturb task.lr=0.001,0.003,0.01 optimizer.shrink=0.003,0.01,0.03
      clipping: optimizer=clipping task.lr=0.0003,0.001,0.003 optimizer.bound=1,2,4
      upgd: optimizer=upgd task.lr=0.001,0.003,0.01 optimizer.shrink=0.001,0.003,0.01
      redo: +baseline=redo task.lr=0.0003,0.001,0.003 schedule.threshold=0.003,0.01,0.03
      swr: +baseline=swr task.lr=0.0003,0.001,0.003 callbacks.swr.threshold=1e-8,1e-7,1e-6
      contribution: pruner=contribution task.lr=0.0003,0.001,0.003 schedule.rate=0.00003,0.0001,0.0003
      decorrelated: optimizer=decorrelated optimizer.every=100 optimizer.decay=0.5 optimizer.max_gain=2 optimizer.anneal=0 optimizer.first_gain=1 optimizer.first_l2=0 task.lr=0.001,0.003,0.01 task.l2=0.001,0.003,0.01

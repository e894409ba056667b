# @package _global_
# All methods on the short benchmark. "plain" has the Callback's own defaults, and no more tuning than the others.
defaults:
  - override /task: permuted_mnist_short

seed: 100
runs: 3

hydra:
  sweeper:
    arms:
      decorrelated: optimizer=decorrelated
      decorrelated, plain: optimizer=decorrelated optimizer.every=100 optimizer.decay=0.5 optimizer.max_gain=2 optimizer.anneal=0 optimizer.first_gain=1 optimizer.first_l2=0 @search_plasticity_methods.decorrelated
      sgd: "@search_plasticity_methods.sgd"
      adam: optimizer=adam @search_plasticity_methods.adam
      l2: "@search_plasticity_methods.l2"
      l2_init: optimizer=l2_init @search_plasticity_methods.l2_init
      shrink_perturb: optimizer=shrink_perturb @search_plasticity_methods.shrink_perturb
      clipping: optimizer=clipping @search_plasticity_methods.clipping
      upgd: optimizer=upgd @search_plasticity_methods.upgd
      redo: +baseline=redo @search_plasticity_methods.redo
      swr: +baseline=swr @search_plasticity_methods.swr
      contribution: pruner=contribution @search_plasticity_methods.contribution

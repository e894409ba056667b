# @package _global_
# Along a cubic, in optimizer steps. +schedule.amount=N prunes N weights at each event instead.
schedule:
  _name_: gradual
  sparsity: 0.5
  every: 100
  start: null  # Steps before the first event. By default, `every`.
  end: null  # The step by which the sparsity is reached. By default, three quarters of the way through the run.

callbacks:
  pruner:
    sparsity: ${schedule.sparsity}
    end: ${schedule.end}
    amount: ${oc.select:schedule.amount,1}

defaults:
  - override /method@_global_.method: merge  # Unless the task or the command line has another.

_target_: regrow.merging.LeastSquares
budget: 0.0001  # The squared change allowed in the next layer, as a share of its variance.
epsilon: null  # The MMSE of Brantley 2016, in place of the budget.
widths: null  # One for each hidden layer, in place of both.
share: null  # The share that is removed, in place of all three.
of: units  # What it is a share of: each layer's units, or the model's parameters or multiply_adds.
sequential: true  # For a size, false skips the refit that makes up for earlier merges.
keep: 0.1  # The least share of its first width that a layer keeps.

# With no estimator there is no Decorrelator, and `instantiate(cfg.callbacks)` builds the rest.
callbacks:
  estimator: null

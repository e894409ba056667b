# @package callbacks.deep_r
# Add it to a sparse task with growth=none +baseline=deep_r.
_target_: regrow.callbacks.DeepR
every: 32  # The source has 1. A shorter period is more accurate, and slower.
l1: 0.0001
temperature: 0  # The authors of multi-MNIST found that the noise makes no difference there.

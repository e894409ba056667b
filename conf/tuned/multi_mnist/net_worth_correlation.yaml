# @package tuned
# As search_multi_mnist selected. It drops the rare pixels, whose huge values limit the step size of other wirings.
lr: 0.0055

# @package _global_
# It drops the rare pixels, whose huge standardised values limit the other wirings' step size.
tuned_lr: 0.0055

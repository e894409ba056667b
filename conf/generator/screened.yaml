_target_: regrow.generators.Screened
candidates: 100
examples: 2000
loyalty: 1.1  # How much better than an offered feature a candidate must be. 0 always swaps.

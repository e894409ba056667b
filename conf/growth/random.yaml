_target_: regrow.generators.RandomGrowth
share: 0.02  # Of the remaining weights, swapped at each event.
newborn: zero  # Or median: where a new weight's trace starts.
values: zero  # Or lecun, for a random value.

_name_: rounds
every: 20_000
start: null  # Steps before the first event. By default, `every`.
share: 0.2  # Of the features, replaced at each event.

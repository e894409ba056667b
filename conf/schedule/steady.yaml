_name_: steady
every: 10_000
start: null  # Steps before the first event. By default, `every`.

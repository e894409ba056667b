# Counted in epochs. With neither set, the event is at the end of training; with `start` alone there is one.
_name_: epochs
every: null
start: null

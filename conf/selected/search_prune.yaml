activation: pruner.decay=0.99
gradient: pruner.decay=0.999999
dropout: pruner.p=0.005 pruner.decay=0.99999
p0.01: pruner.decay=0.99999
p0.005: pruner.decay=0.99999
p0.0025: pruner.decay=0.9999
p0.001: pruner.decay=0.9999
p0.0005: pruner.decay=0.999
p0.0001: pruner.decay=0.999

activation: pruner.decay=0.999999
gradient: pruner.decay=0.999
dropout: pruner.p=0.001 pruner.decay=0.999999

signed: pruner.decay=0.9999 pruner.curvature=8
unlabelled: pruner.decay=0.99998 pruner.curvature=2

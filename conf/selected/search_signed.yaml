signed: pruner.decay=0.999995 pruner.curvature=2
unlabelled: pruner.decay=0.99998 pruner.curvature=2
mixed: pruner.switch=0.5

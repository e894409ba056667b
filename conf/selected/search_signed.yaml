signed: pruner.decay=0.999999 pruner.curvature=1
unlabelled: pruner.decay=0.999995 pruner.curvature=1
mixed: pruner.switch=0.5

sgd: task.lr=0.001
adam: task.lr=0.0001
l2: task.lr=0.001 task.l2=0.003
l2_init: task.lr=0.003 optimizer.strength=0.01
shrink_perturb: task.lr=0.003 optimizer.shrink=0.01
clipping: task.lr=0.001 optimizer.bound=2
upgd: task.lr=0.003 optimizer.shrink=0.003
redo: task.lr=0.001 schedule.threshold=0.01
swr: task.lr=0.001 callbacks.swr.threshold=1e-07
contribution: task.lr=0.001 schedule.rate=0.0001
decorrelated: task.lr=0.003 task.l2=0.003

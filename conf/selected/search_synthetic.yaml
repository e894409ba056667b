none: task.lr=0.001
l2: task.lr=0.001 task.l2=0.005
random: task.lr=0.003
ideal: task.lr=0.003
high_none: task.lr=0.003
high_ideal: task.lr=0.005

none: task.lr=0.003
l2: task.lr=0.003 task.l2=0.01
random: task.lr=0.003
ideal: task.lr=0.005
high_none: task.lr=0.003
high_ideal: task.lr=0.003

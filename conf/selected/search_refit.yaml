refit: task.lr=0.005
screened: task.lr=0.003
high_refit: task.lr=0.005
high_screened: task.lr=0.003

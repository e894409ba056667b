sgd: task.batch_size=16 task.lr=0.05

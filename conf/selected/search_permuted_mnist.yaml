l2: task.l2=0.001
adaptable: schedule.rate=0.0003

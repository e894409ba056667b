l2: task.l2=0.01
contribution: schedule.rate=0.0001
adaptable: schedule.rate=0.0001
decorrelated: schedule.rate=0.0001
refit: schedule.rate=0.0001

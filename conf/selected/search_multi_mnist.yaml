ours: task.lr=0.0055
ideal: task.lr=0.0039
set: task.lr=0.0039
continual_set: task.lr=0.0039
rigl: task.lr=0.0039
deep_r: task.lr=0.0078

"""The streaming tasks' networks as the methods see them: a window of many steps at a time, for all seeds."""

"""The operator's side of a run: the keyboard and the console that steer it, and what they are shown."""

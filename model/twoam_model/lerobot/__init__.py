"""The folder that LeRobot saves a policy in, as far as it is the same for every policy."""

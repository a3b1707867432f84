"""Labelled episodes as a LeRobot v3 data set, for LeRobot's own trainer."""

"""The guard's work on one part of a target: a pose, an arm's joints or a gripper. Values are in the standard forms."""

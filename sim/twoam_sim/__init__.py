"""LIBERO as a twoam robot, with the LIBERO-Mem tasks, a scripted Agent, and evaluation."""

"""The operator's console: a process of its own, so that no browser can delay the control loop."""

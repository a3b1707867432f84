"""Training the local Agent's eyes, from the labels that teach the policy."""

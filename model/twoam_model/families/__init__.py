"""One folder for each kind of model: how its checkpoints are read, its forward pass, and its graphs."""

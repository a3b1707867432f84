"""Hugging Face's SmolVLA: the first layers of SmolVLM2 with a narrower Llama expert, as LeRobot saves it."""

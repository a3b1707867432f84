"""Physical Intelligence's π0 and π0.5: PaliGemma with a Gemma expert, as LeRobot and openpi save them."""

"""Finding the agent camera from poses of the arm. Nothing here moves it."""

"""Jobs, the workers that run them, the time plan and scoring."""

"""What is predicted: labels, decisions, metrics and the blend."""

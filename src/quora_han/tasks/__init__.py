"""What is predicted: labels, decisions, scores and blends."""

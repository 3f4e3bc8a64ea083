"""The user's own networks, losses and text rules."""

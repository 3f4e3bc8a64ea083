"""The run folder: writing it, and predicting from it."""

"""The stages from a dataset to a finished run."""

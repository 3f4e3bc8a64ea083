"""A search over the settings with Optuna, the optional extra `tune`."""

"""Turning the package into one readable Kaggle kernel."""

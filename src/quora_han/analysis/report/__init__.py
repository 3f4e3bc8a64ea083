"""Pages and tables about finished runs and their data."""

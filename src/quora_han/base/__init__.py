"""Errors, safe files and logging, used by every layer."""

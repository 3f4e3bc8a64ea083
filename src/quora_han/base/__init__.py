"""Errors, files, logs and the process, used by every layer."""

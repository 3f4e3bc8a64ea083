"""Settings, presets and config files."""

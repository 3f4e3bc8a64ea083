"""What a user can choose: settings, presets, config files and the names of the parts."""

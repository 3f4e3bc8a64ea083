"""From table files to a dataset with folds."""

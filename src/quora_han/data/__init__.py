"""From CSV files to flat arrays of token ids."""

"""From strings to flat arrays of token ids."""

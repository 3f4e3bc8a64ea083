"""Word vectors: their file formats, the memmap store and look-up."""

"""Looking into finished runs: explanations, the report and comparisons."""

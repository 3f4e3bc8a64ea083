"""Looking into finished runs: explanations, the report, bias and comparisons."""

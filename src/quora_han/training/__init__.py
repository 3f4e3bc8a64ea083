"""From a dataset to a finished run: stages, jobs, workers and the run folder."""

"""One fold of one model as a job: the plan, the dispatch loop and the workers."""

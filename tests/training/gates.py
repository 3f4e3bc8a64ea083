"""Holds chosen jobs after their first step, so that a test can act at a known point of a run.

As a program, this is the `quora-han` command with gates in the folder that $GATES names.
"""

import os
import time
from pathlib import Path

from quora_han.cli.main import main
from quora_han.training import jobs, workers


class Gates:
    """A gate for each job, named as in "han-0": member han, fold 0. All are open at first."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def close(self, *names):
        for name in names:
            (self.folder / f"{name}.closed").touch()

    def open_all(self):
        for path in list(self.folder.iterdir()):
            path.unlink()

    def held_processes(self):
        """The ids of the processes that wait at a gate."""
        return [int(path.stem) for path in self.folder.glob("*.held")]

    def run_job(self, job, scratch, report):
        closed = self.folder / f"{job.learner.member.name}-{job.fold}.closed"

        def wait_at_gate(share_done):
            if closed.exists():
                (self.folder / f"{os.getpid()}.held").touch()
            while closed.exists():
                time.sleep(0.01)
            report(share_done)

        return jobs.run_job(job, scratch, wait_at_gate)

    def install_on_dask_worker(self):
        from quora_han.training import cluster

        cluster.run_job = self.run_job


# A spawned worker imports its parent's main module under the second name.
if __name__ in ("__main__", "__mp_main__"):
    workers.run_job = Gates(os.environ["GATES"]).run_job
if __name__ == "__main__":
    main()

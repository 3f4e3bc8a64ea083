"""Places to run jobs. Each worker takes one job at a time."""

import ctypes
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from quora_han.base.logs import log
from quora_han.base.process import own_process
from quora_han.jobs.hardware import ask_driver, core_count, visible_gpus, worker_devices
from quora_han.jobs.job import Job, JobResult
from quora_han.jobs.runner import run_job
from quora_han.learners.learner import Learner

SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ENVIRONMENT_LOCK = threading.Lock()
SHARE_DONE: list[ctypes.c_double] = []  # In a worker process: the cell that its parent reads.


class Worker(Protocol):
    has_card: bool

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


class JobStopped(BaseException):
    """Unwinds a job that nobody waits for, past any handler that would try it again."""


class ThreadWorker:
    """Runs jobs in this process."""

    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch, self.has_card, self.executor = scratch, bool(device), ThreadPoolExecutor(1)
        self.share_done, self.closed = 0.0, False

    def submit(self, job: Job) -> Future[JobResult]:
        self.share_done = 0.0
        return self.executor.submit(run_job, job, self.scratch, self.hear)

    def hear(self, share_done: float) -> None:
        if self.closed:
            raise JobStopped
        self.share_done = share_done

    def progress(self) -> float:
        return self.share_done

    def close(self) -> None:
        self.closed = True
        self.executor.shutdown(wait=False)


class ProcessWorker:
    """Runs jobs in a process of its own, so that its death takes no other job with it."""

    def __init__(self, scratch: Path, device: str, set_up: Callable[[], object]) -> None:
        self.scratch, self.set_up = scratch, set_up
        self.device, self.has_card = device, bool(device)
        self.share_done = multiprocessing.RawValue("d", 0.0)
        self.start()

    def start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.executor = ProcessPoolExecutor(1, spawn, start_worker, (self.share_done, self.set_up))
        with inherited_by_child(SINGLE_THREADED | {"CUDA_VISIBLE_DEVICES": self.device}):
            self.executor.submit(os.getpid)
        self.processes = list(self.executor._processes.values())

    def submit(self, job: Job) -> Future[JobResult]:
        self.share_done.value = 0.0
        try:
            return self.executor.submit(run_in_worker, job, self.scratch)
        except BrokenExecutor:
            self.close()
            self.start()
            return self.executor.submit(run_in_worker, job, self.scratch)

    def progress(self) -> float:
        return self.share_done.value

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        self.executor.shutdown(cancel_futures=True)


@contextmanager
def inherited_by_child(variables: dict[str, str]) -> Iterator[None]:
    """A child has these before its first import, and leaves Ctrl-C to its parent."""
    with ENVIRONMENT_LOCK:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_worker(share_done: ctypes.c_double, set_up: Callable[[], object]) -> None:
    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    SHARE_DONE.append(share_done)
    own_process()
    set_up()


def run_in_worker(job: Job, scratch: Path) -> JobResult:
    return run_job(job, scratch, partial(setattr, SHARE_DONE[0], "value"))


@contextmanager
def local_workers(
    scratch: Path, learners: Sequence[Learner], workers: int | None, set_up: Callable | None
) -> Iterator[Sequence[Worker]]:
    """`workers` of them, or as many as suit the machine, for a job by each of `learners`.

    A lone worker is a thread. So are all when there is no way to `set_up` a process.
    """
    on_card = [learner for learner in learners if learner.uses_card]
    gpus = visible_gpus()[: None if set_up else 1] if on_card else []
    for cards in (gpus, []):
        devices = worker_devices(workers, cards, len(on_card), len(learners) - len(on_card))
        with ExitStack() as stack:
            opened: list[ThreadWorker | ProcessWorker] = []
            for device in devices:
                if set_up and len(devices) > 1:
                    opened.append(ProcessWorker(scratch, device, set_up))
                else:
                    opened.append(ThreadWorker(scratch, device))
                stack.callback(opened[-1].close)
            checks = [w.executor.submit(on_card[0].card_fault) for w in opened if w.has_card]
            if fault := max((str(c.exception() or c.result()) for c in checks), default=""):
                driver = re.search(r"CUDA Version: [\d.]+", ask_driver())
                fault += f" (the driver reports {driver[0]})" if driver else ""
                log.warning("no GPU can be used, so the CPU cores do the work: %s", fault)
                continue
            where = f"{len(opened)} worker processes" if set_up and opened[1:] else "this process"
            log.info("devices: %d cores, %d GPUs; jobs run in %s", core_count(), len(cards), where)
            yield opened
            return

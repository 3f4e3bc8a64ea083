"""Places to run jobs. Each worker takes one job at a time.

The one loop that hands jobs to workers, for training, tuning and the benchmarks.
"""

import ctypes
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from quora_han.core.errors import RunError
from quora_han.core.logs import log
from quora_han.core.process import (
    ask_driver,
    configure_process,
    core_count,
    visible_gpus,
    worker_devices,
)
from quora_han.models.learner import Learner
from quora_han.training.jobs import Job, JobResult, run_job

SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ENVIRONMENT_LOCK = threading.Lock()
SHARE_DONE: list[ctypes.c_double] = []  # In a worker process: the cell that its parent reads.


class Worker(Protocol):
    has_gpu: bool

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


class JobStopped(BaseException):
    """Unwinds a job that nobody waits for, past any handler that would try it again."""


class ThreadWorker:
    """Runs jobs in this process."""

    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch, self.has_gpu, self.executor = scratch, bool(device), ThreadPoolExecutor(1)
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
        self.device, self.has_gpu = device, bool(device)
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
    configure_process()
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
    on_gpu = [learner for learner in learners if learner.uses_gpu]
    gpus = visible_gpus()[: None if set_up else 1] if on_gpu else []
    for cards in (gpus, []):
        devices = worker_devices(workers, cards, len(on_gpu), len(learners) - len(on_gpu))
        with ExitStack() as stack:
            opened: list[ThreadWorker | ProcessWorker] = []
            for device in devices:
                if set_up and len(devices) > 1:
                    opened.append(ProcessWorker(scratch, device, set_up))
                else:
                    opened.append(ThreadWorker(scratch, device))
                stack.callback(opened[-1].close)
            checks = [w.executor.submit(on_gpu[0].gpu_fault) for w in opened if w.has_gpu]
            if fault := max((str(c.exception() or c.result()) for c in checks), default=""):
                driver = re.search(r"CUDA Version: [\d.]+", ask_driver())
                fault += f" (the driver reports {driver[0]})" if driver else ""
                log.warning("no GPU can be used, so the CPU cores do the work: %s", fault)
                continue
            where = f"{len(opened)} worker processes" if set_up and opened[1:] else "this process"
            log.info("devices: %d cores, %d GPUs; jobs run in %s", core_count(), len(cards), where)
            yield opened
            return


@dataclass(eq=False)
class QueuedJob:
    """A job on its way. It ends with a result or a failure."""

    job: Job
    label: str
    result: JobResult | None = None
    failure: str = ""
    retried: bool = False
    began: float = 0.0


@dataclass
class Dispatcher:
    workers: Sequence[Worker]
    on_idle: Callable[[Worker], None] = lambda worker: None  # May add to `waiting`.
    before_start: Callable[[QueuedJob], Job] = lambda ticket: ticket.job
    waiting: list[QueuedJob] = field(default_factory=list)
    running: dict[Future[JobResult], tuple[QueuedJob, Worker]] = field(default_factory=dict)

    def lane(self, job: Job) -> list[Worker]:
        """The workers that may take `job`: GPUs or cores, unless there is only the other kind."""
        suited = [worker for worker in self.workers if worker.has_gpu == job.learner.uses_gpu]
        return suited or list(self.workers)

    def rounds(self) -> Iterator[list[QueuedJob]]:
        """Keep the workers busy, and yield the tickets that have ended, a few times a second."""
        while self.start_jobs():
            yield []  # Slow work belongs here, while every worker has a job.
            finished = wait(self.running, 0.25, FIRST_COMPLETED).done
            yield [ticket for future in finished if (ticket := self.collect(future))]

    def start_jobs(self) -> bool:
        for worker in self.workers:
            if all(worker is not busy for _, busy in self.running.values()):
                if not self.next_for(worker):
                    self.on_idle(worker)
                if ticket := self.next_for(worker):
                    self.running[worker.submit(self.before_start(ticket))] = ticket, worker
                    self.waiting.remove(ticket)
        return bool(self.running)

    def next_for(self, worker: Worker) -> QueuedJob | None:
        return next((ticket for ticket in self.waiting if worker in self.lane(ticket.job)), None)

    def collect(self, future: Future[JobResult]) -> QueuedJob | None:
        (ticket, _), error = self.running.pop(future), future.exception()
        if isinstance(error, BrokenExecutor) and not ticket.retried:
            log.warning("%s: its worker died; running it again", ticket.label)
            ticket.retried = True
            self.waiting.insert(0, ticket)
            return None
        if error:
            ticket.failure = describe_failure(error)
            return ticket
        ticket.result = future.result()
        for note in ticket.result.notes:
            log.warning("%s: %s", ticket.label, note)
        return ticket


def describe_failure(error: BaseException) -> str:
    if isinstance(error, BrokenExecutor):
        return "its worker died twice. If memory ran out, lower --workers or batch_size."
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"[:600]

"""Places to run jobs. Each worker is an executor that takes one job at a time."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from quora_han.base.logs import log
from quora_han.training.hardware import core_count, memory_gib, visible_gpus, worker_devices
from quora_han.training.job import Job, JobResult
from quora_han.training.runner import run_job

SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# By default glibc hands each freed tensor back to the system, and pays to fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
WORKER_STATE: dict[str, Any] = {}


class Worker(Protocol):
    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


WorkerOpener = Callable[[Path], AbstractContextManager[Sequence[Worker]]]


class JobStopped(BaseException):
    """Unwinds a job that nobody waits for, past any handler that would try it again."""


class ThreadWorker:
    """Runs jobs in this process."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.executor = scratch, ThreadPoolExecutor(1)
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
        self.executor.shutdown()


class ProcessWorker:
    """Runs jobs in a process of its own, so that its death takes no other job with it."""

    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch, self.device = scratch, device
        self.context = multiprocessing.get_context("spawn")
        self.share_done = self.context.RawValue("d", 0.0)
        self.start()

    def start(self) -> None:
        before = set(multiprocessing.active_children())
        self.executor = ProcessPoolExecutor(1, self.context, start_worker, (self.share_done,))
        # The child inherits these before it imports anything.
        variables = SINGLE_THREADED | KEEP_FREED_MEMORY | {"CUDA_VISIBLE_DEVICES": self.device}
        with environment(variables), interrupts_blocked():
            self.executor.submit(os.getpid)
        self.processes = set(multiprocessing.active_children()) - before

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
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def interrupts_blocked() -> Iterator[None]:
    """Ctrl-C is the parent's to handle. A child keeps this mask from its first instruction."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_worker(share_done: Any) -> None:
    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    WORKER_STATE["share_done"] = share_done
    threading.Thread(target=leave_with_parent, daemon=True).start()


def run_in_worker(job: Job, scratch: Path) -> JobResult:
    return run_job(job, scratch, lambda share: setattr(WORKER_STATE["share_done"], "value", share))


def open_workers(
    choice: int | WorkerOpener | None, scratch: Path, jobs: int
) -> AbstractContextManager[Sequence[Worker]]:
    return choice(scratch) if callable(choice) else local_workers(scratch, choice, jobs)


@contextmanager
def local_workers(scratch: Path, workers: int | None, jobs: int) -> Iterator[Sequence[Worker]]:
    """`workers` processes, or as many as suit the machine. One worker means this process."""
    gpus, cores = visible_gpus(), core_count()
    devices = worker_devices(workers, gpus, cores, memory_gib())[:jobs]
    where = "this process" if len(devices) == 1 else f"{len(devices)} worker processes"
    log.info("devices: %d cores, %d GPUs; jobs run in %s", cores, len(gpus), where)
    with ExitStack() as stack:
        opened = []
        for device in devices:
            worker = ThreadWorker(scratch) if len(devices) == 1 else ProcessWorker(scratch, device)
            stack.callback(worker.close)
            opened.append(worker)
        yield opened

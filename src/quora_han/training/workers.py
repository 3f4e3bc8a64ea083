"""Workers, and the dispatcher that keeps them busy.

A worker runs one job at a time, on one GPU or one CPU core. It is a thread of this process, a
process of its own, or a worker of a Dask cluster (see `cluster`). `local_workers` opens as many as
suit this machine.

The `Dispatcher` hands queued jobs to idle workers and collects the results. It knows nothing of
plans or budgets, so training, tuning and the smoke test all use it.
"""

import ctypes
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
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
from pathlib import Path
from typing import Any, Protocol

from quora_han.core.errors import RunError, counted
from quora_han.core.logs import log
from quora_han.core.process import (
    ask_driver,
    configure_process,
    core_count,
    visible_gpus,
    worker_devices,
)
from quora_han.models.devices import Trial, try_gpu
from quora_han.models.learner import Learner
from quora_han.training.jobs import Job, JobResult, run_job

# Each worker has one core, so its numerical libraries must not start threads for the others.
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ENVIRONMENT_LOCK = threading.Lock()  # Two threads that train at once share `os.environ`.
POLL_SECONDS = 0.25  # The longest that the dispatcher waits before its caller gets a turn.
LONGEST_FAILURE = 600  # Characters kept of an unexpected exception's message.

# Set in a worker process only: the shared memory from which its parent reads the job's progress.
shared_progress: ctypes.c_double


class Worker(Protocol):
    """A place where one job runs at a time."""

    gpu_libraries: Collection[str]  # Those that can train on its GPU. None, if it has no GPU.

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


class JobStopped(BaseException):
    """Stops a job that nobody waits for.

    It is no `Exception`, so a learner cannot take it for a failure and try the fit again.
    """


class ThreadWorker:
    """Runs jobs on a thread of this process."""

    def __init__(self, scratch: Path, gpu_libraries: Collection[str]) -> None:
        self.scratch = scratch
        self.gpu_libraries = gpu_libraries
        self.executor = ThreadPoolExecutor(1)
        self.share_done = 0.0
        self.closed = False

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job on the thread."""
        self.share_done = 0.0
        return self.executor.submit(run_job, job, self.scratch, self.on_step)

    def on_step(self, share_done: float) -> None:
        """Note the job's progress, or stop the job if the worker is closed."""
        if self.closed:
            raise JobStopped
        self.share_done = share_done

    def progress(self) -> float:
        """The share of the current job that is done."""
        return self.share_done

    def close(self) -> None:
        """Return at once. A thread cannot be killed, so its job stops after the next step."""
        self.closed = True
        self.executor.shutdown(wait=False)


class ProcessWorker:
    """Runs jobs in a process of its own, so that its death takes no other job with it.

    The process sees only the GPU `device`, or none if that is empty. It calls `set_up` first.
    """

    def __init__(
        self,
        scratch: Path,
        device: str,
        gpu_libraries: Collection[str],
        set_up: Callable[[], object],
    ) -> None:
        self.scratch = scratch
        self.device = device
        self.gpu_libraries = gpu_libraries
        self.set_up = set_up
        self.share_done = multiprocessing.RawValue("d", 0.0)
        self.start()

    def start(self) -> None:
        """Start the process. It is spawned, because TensorFlow does not survive a fork."""
        self.executor = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=set_up_worker_process,
            initargs=(self.share_done, self.set_up),
        )
        with inherited_by_child(SINGLE_THREADED | {"CUDA_VISIBLE_DEVICES": self.device}):
            self.executor.submit(os.getpid)  # The pool starts its process with its first task.
        self.processes = list(self.executor._processes.values())

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job, in a new process if the last one has died."""
        self.share_done.value = 0.0
        try:
            return self.executor.submit(run_in_worker_process, job, self.scratch)
        except BrokenExecutor:
            self.close()
            self.start()
            return self.executor.submit(run_in_worker_process, job, self.scratch)

    def progress(self) -> float:
        """The share of the current job that is done."""
        return self.share_done.value

    def close(self) -> None:
        """Kill the process, and with it any job that it is running."""
        for process in self.processes:
            process.kill()
        self.executor.shutdown(cancel_futures=True)


@contextmanager
def inherited_by_child(variables: dict[str, str]) -> Iterator[None]:
    """Give these environment variables to any process that starts inside the block.

    The child has them before its first import, which is when libraries read them. It also starts
    with SIGINT blocked, so that its parent alone deals with Ctrl-C.
    """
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


def set_up_worker_process(share_done: ctypes.c_double, set_up: Callable[[], object]) -> None:
    """The first thing that a worker process runs."""
    global shared_progress
    shared_progress = share_done
    threading.Thread(target=exit_with_parent, daemon=True).start()
    configure_process()
    set_up()


def exit_with_parent() -> None:
    """Wait for the parent to end, then end too. A parent that is killed cannot close its worker."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_in_worker_process(job: Job, scratch: Path) -> JobResult:
    """Run a job, and keep its progress where the parent can read it."""

    def on_step(share_done: float) -> None:
        shared_progress.value = share_done

    return run_job(job, scratch, on_step)


LocalWorker = ThreadWorker | ProcessWorker


@contextmanager
def local_workers(
    scratch: Path,
    learners: Sequence[Learner[Any]],
    workers: int | None,
    set_up: Callable[[], object] | None,
) -> Iterator[Sequence[Worker]]:
    """Open `workers` workers, or with None as many as suit the machine, and close them afterwards.

    `learners` has one entry for each job to come, and `scratch` holds those jobs' data. Each worker
    process calls `set_up` as it starts. With `set_up=None` all the workers are threads, and a lone
    worker always is one. The jobs of a library that cannot use the GPUs go to the CPU's workers.
    """
    job_libraries = [learner.gpu_library for learner in learners]
    libraries = [name for name in dict.fromkeys(job_libraries) if name]
    gpus = visible_gpus() if libraries else []
    if set_up is None:
        gpus = gpus[:1]  # Only a process can be given a GPU of its own.

    while True:  # A fault changes which workers are needed, and may have killed one.
        gpu_jobs = sum(library in libraries for library in job_libraries)
        devices = worker_devices(workers, gpus, gpu_jobs, len(learners) - gpu_jobs)
        with opened_workers(scratch, devices, tuple(libraries), set_up) as opened:
            if failed := next((name for name in libraries if not trains_on_gpus(opened, name)), ""):
                libraries.remove(failed)
                continue
            processes = sum(isinstance(worker, ProcessWorker) for worker in opened)
            in_workers = counted(processes, "worker process", "worker processes")
            where = in_workers if processes else "this process"
            gpu_count = len(gpus) if libraries else 0
            cores, cards = counted(core_count(), "core"), counted(gpu_count, "GPU")
            log.info("devices: %s, %s; jobs run in %s", cores, cards, where)
            yield opened
            return


@contextmanager
def opened_workers(
    scratch: Path,
    devices: Sequence[str],
    libraries: Collection[str],
    set_up: Callable[[], object] | None,
) -> Iterator[list[LocalWorker]]:
    """Open a worker on each device, and close them all afterwards. GPUs serve the `libraries`."""
    with ExitStack() as stack:
        opened: list[LocalWorker] = []
        for device in devices:
            own_libraries = libraries if device else ()
            if set_up and len(devices) > 1:
                opened.append(ProcessWorker(scratch, device, own_libraries, set_up))
            else:
                opened.append(ThreadWorker(scratch, own_libraries))
            stack.callback(opened[-1].close)
        yield opened


def trains_on_gpus(workers: Sequence[LocalWorker], library: str) -> bool:
    """Whether the library can train on the GPU of every worker that has one. If not, warn."""
    started = [one.executor.submit(try_gpu, library) for one in workers if one.gpu_libraries]
    trials = [outcome_of(future, library) for future in started]
    if fault := next((trial.fault for trial in trials if trial.fault), ""):
        if cuda := re.search(r"CUDA Version: [\d.]+", ask_driver()):
            fault += f" (the driver reports {cuda[0]})"
        log.warning("no GPU can be used by %s, so the CPU cores do its work: %s", library, fault)
        return False
    for note in dict.fromkeys(note for trial in trials for note in trial.notes):
        log.warning("%s", note)
    return True


def outcome_of(future: Future[Trial], library: str) -> Trial:
    """Wait for a trial. A faulty CUDA library may end the whole process that tries it."""
    error = future.exception()
    if isinstance(error, BrokenExecutor):
        return Trial(f"{library} crashed the process that tried it", [])
    return Trial(describe_failure(error), []) if error else future.result()


@dataclass(eq=False)
class QueuedJob:
    """A job in the dispatcher's hands. When it has ended, it has a `result` or a `failure`."""

    job: Job
    label: str  # Its name in the log.
    result: JobResult | None = None
    failure: str = ""
    retried: bool = False  # Whether it has already lost a worker.
    began: float = 0.0  # On the scheduler's clock.


@dataclass
class Dispatcher:
    """Hands the `waiting` jobs to idle workers, in order. A job whose worker dies runs once more.

    `on_idle` is called for a worker that has no job to take, and may add to `waiting`.
    `before_start` returns the job that is really sent, so that it can be given a deadline.
    """

    workers: Sequence[Worker]
    on_idle: Callable[[Worker], None] = lambda worker: None
    before_start: Callable[[QueuedJob], Job] = lambda queued: queued.job
    waiting: list[QueuedJob] = field(default_factory=list)
    running: dict[Future[JobResult], tuple[QueuedJob, Worker]] = field(default_factory=dict)

    def rounds(self) -> Iterator[list[QueuedJob]]:
        """Run until no job is left, and yield the jobs that have ended a few times a second.

        An empty list is also yielded each time the workers have been given their jobs. That is the
        moment for the caller's own slow work, since no worker is kept waiting by it.
        """
        while True:
            self.start_jobs()
            if not self.running:
                return
            yield []
            finished = wait(self.running, POLL_SECONDS, FIRST_COMPLETED).done
            collected = [self.collect(future) for future in finished]
            yield [queued for queued in collected if queued is not None]

    def lane(self, job: Job) -> list[Worker]:
        """The workers that may take `job`: the GPUs that it can use, else the CPUs, else all."""
        library = job.learner.gpu_library
        on_gpus = [worker for worker in self.workers if library in worker.gpu_libraries]
        on_cpus = [worker for worker in self.workers if not worker.gpu_libraries]
        return on_gpus or on_cpus or list(self.workers)

    def start_jobs(self) -> None:
        """Give each idle worker a job, if there is one for it."""
        for worker in self.workers:
            if any(worker is busy for _, busy in self.running.values()):
                continue
            if not self.next_for(worker):
                self.on_idle(worker)
            if queued := self.next_for(worker):
                future = worker.submit(self.before_start(queued))
                self.running[future] = (queued, worker)
                self.waiting.remove(queued)

    def next_for(self, worker: Worker) -> QueuedJob | None:
        """The first waiting job that `worker` may take."""
        return next((queued for queued in self.waiting if worker in self.lane(queued.job)), None)

    def collect(self, future: Future[JobResult]) -> QueuedJob | None:
        """Return a finished job with its result or failure, or None if it is to run again."""
        queued, _ = self.running.pop(future)
        error = future.exception()
        if isinstance(error, BrokenExecutor) and not queued.retried:
            log.warning("%s: its worker died; running it again", queued.label)
            queued.retried = True
            self.waiting.insert(0, queued)
            return None
        if error:
            queued.failure = describe_failure(error)
            return queued
        queued.result = future.result()
        for note in queued.result.notes:
            log.warning("%s: %s", queued.label, note)
        return queued


def describe_failure(error: BaseException) -> str:
    """Why a job failed, for the log and the plan."""
    if isinstance(error, BrokenExecutor):
        return "its worker died twice. If memory ran out, lower --workers or batch_size."
    if isinstance(error, RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"[:LONGEST_FAILURE]

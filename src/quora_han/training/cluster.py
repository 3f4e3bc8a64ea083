"""Runs jobs on a Dask cluster whose workers share no disk with us."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

from quora_han.core.errors import InputError, RunError
from quora_han.core.logs import log
from quora_han.core.plugins import plugins_for_workers
from quora_han.core.process import configure_process
from quora_han.training.jobs import Job, JobResult, run_job
from quora_han.training.workers import JobStopped, Worker

try:
    import distributed
except ImportError:
    raise InputError(
        "--scheduler needs Dask. Install the cluster extra: pip install '.[cluster]'."
    ) from None

CONNECT_SECONDS = 20


class DataPlugin(distributed.WorkerPlugin):
    """Carries the jobs' data once to each worker, also to one that joins or restarts later."""

    def __init__(self, scratch: Path) -> None:
        self.name = f"quora-han-{uuid.uuid4().hex}"
        self.set_up = plugins_for_workers()
        self.files = {str(p.relative_to(scratch)): p.read_bytes() for p in scratch.glob("*/*")}

    def setup(self, worker: distributed.Worker) -> None:
        configure_process()  # This also undoes Dask's eager trimming of the heap, which is slow.
        self.set_up()
        self.folder = Path(worker.local_directory) / self.name
        while self.files:
            name, content = self.files.popitem()
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content)

    def teardown(self, worker: distributed.Worker) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def run_on_cluster(job: Job, plugin_name: str) -> JobResult | None:
    worker = distributed.get_worker()

    def stop_if_abandoned(_: float) -> None:
        if plugin_name not in worker.plugins:
            raise JobStopped

    with suppress(JobStopped):
        return run_job(job, Path(worker.local_directory) / plugin_name, stop_if_abandoned)
    return None


class ClusterWorker:
    """A place for one job. Dask itself runs a job again if its worker dies."""

    has_gpu = False  # Not known, so it takes any job.

    def __init__(self, client: distributed.Client, plugin_name: str, address: str) -> None:
        self.plugin_name = plugin_name
        self.executor = client.get_executor(pure=False, workers=[address], allow_other_workers=True)

    def submit(self, job: Job) -> Future[JobResult]:
        outcome: Future[JobResult] = Future()

        def relay(finished: Future[JobResult]) -> None:
            if finished.cancelled():
                outcome.set_exception(BrokenExecutor())
            elif error := finished.exception():
                outcome.set_exception(error)
            else:
                outcome.set_result(finished.result())

        self.executor.submit(run_on_cluster, job, self.plugin_name).add_done_callback(relay)
        return outcome

    def progress(self) -> float:
        return 0.0


@contextmanager
def cluster_workers(client: distributed.Client, scratch: Path) -> Iterator[Sequence[Worker]]:
    addresses = list(client.nthreads())
    log.info("devices: %d Dask workers", len(addresses))
    plugin = DataPlugin(scratch)
    client.register_plugin(plugin)
    plugin.files.clear()
    try:
        yield [ClusterWorker(client, plugin.name, address) for address in addresses]
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.unregister_worker_plugin(plugin.name)


def cluster_opener(address: str) -> Callable[[Path], AbstractContextManager[Sequence[Worker]]]:
    """Connect now, so that a wrong address fails before any work."""
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`."
        ) from None
    try:
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
    except TimeoutError:
        raise RunError(
            f"The cluster has no workers. Start one with `dask worker {address} --nthreads 1`."
        ) from None
    return partial(cluster_workers, client)

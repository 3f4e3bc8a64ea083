"""Workers on a Dask cluster, which need share no disk with this machine.

Local workers read the jobs' data from the run's scratch folder. Here a Dask plug-in carries a copy
of that folder to each worker, once, so that a job itself stays small. Each Dask worker then stands
behind a `ClusterWorker`, which the dispatcher uses like a local one.
"""

import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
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

CONNECT_SECONDS = 20  # How long to wait for Dask's scheduler, and then for its first worker.


def cluster_opener(address: str) -> Callable[[Path], AbstractContextManager[Sequence[Worker]]]:
    """Connect to a Dask scheduler, and return a function that opens its workers for a run.

    It connects at once, so that a wrong address fails before any work is done.
    """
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


@contextmanager
def cluster_workers(client: distributed.Client, scratch: Path) -> Iterator[Sequence[Worker]]:
    """Send the data in `scratch` to the cluster, yield its workers, and remove the data again."""
    addresses = list(client.nthreads())
    log.info("devices: %d Dask workers", len(addresses))
    plugin = DataPlugin(scratch)
    client.register_plugin(plugin)
    plugin.files.clear()  # Dask's scheduler has its own copy.
    try:
        yield [ClusterWorker(client, plugin.name, address) for address in addresses]
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.unregister_worker_plugin(plugin.name)


class DataPlugin(distributed.WorkerPlugin):
    """Carries the jobs' data once to each worker, also to one that joins or restarts later."""

    def __init__(self, scratch: Path) -> None:
        self.name = f"quora-han-{uuid.uuid4().hex}"  # Unique, since runs may share a cluster.
        self.restore_user_plugins = plugins_for_workers()
        self.files = {
            str(path.relative_to(scratch)): path.read_bytes() for path in scratch.glob("*/*")
        }

    def setup(self, worker: distributed.Worker) -> None:
        """On the worker: prepare the process, and move the data from memory to its disk."""
        configure_process()  # This also undoes Dask's eager trimming of the heap, which is slow.
        self.restore_user_plugins()
        self.folder = Path(worker.local_directory) / self.name
        while self.files:
            name, content = self.files.popitem()
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def teardown(self, worker: distributed.Worker) -> None:
        """On the worker: delete the data."""
        shutil.rmtree(self.folder, ignore_errors=True)


class ClusterWorker:
    """Runs one job at a time on the Dask worker at `address`. If that dies, Dask picks another."""

    # They are not known. With no worker marked as a GPU's, each takes any job.
    gpu_libraries: Collection[str] = ()

    def __init__(self, client: distributed.Client, plugin_name: str, address: str) -> None:
        self.plugin_name = plugin_name
        self.executor = client.get_executor(pure=False, workers=[address], allow_other_workers=True)

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If Dask cancels it, that counts as the death of its worker."""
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
        """Always 0, because a job on a cluster reports nothing until it ends."""
        return 0.0


def run_on_cluster(job: Job, plugin_name: str) -> JobResult | None:
    """On a Dask worker: run a job on the plug-in's data. Returns None if the run ends first."""
    worker = distributed.get_worker()

    def stop_if_abandoned(share_done: float) -> None:
        if plugin_name not in worker.plugins:  # A run removes its plug-in when it ends.
            raise JobStopped

    try:
        return run_job(job, Path(worker.local_directory) / plugin_name, stop_if_abandoned)
    except JobStopped:
        return None

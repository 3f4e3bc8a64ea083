"""The one loop that hands jobs to workers, for training, tuning and the benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass, field

from quora_han.base.errors import RunError
from quora_han.base.logs import log
from quora_han.jobs.job import Job, JobResult
from quora_han.jobs.workers import Worker


@dataclass(eq=False)
class Ticket:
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
    before_start: Callable[[Ticket], Job] = lambda ticket: ticket.job
    waiting: list[Ticket] = field(default_factory=list)
    running: dict[Future[JobResult], tuple[Ticket, Worker]] = field(default_factory=dict)

    def lane(self, job: Job) -> list[Worker]:
        """The workers that may take `job`: cards or cores, unless there is only the other kind."""
        suited = [worker for worker in self.workers if worker.has_card == job.learner.uses_card]
        return suited or list(self.workers)

    def rounds(self) -> Iterator[list[Ticket]]:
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

    def next_for(self, worker: Worker) -> Ticket | None:
        return next((ticket for ticket in self.waiting if worker in self.lane(ticket.job)), None)

    def collect(self, future: Future[JobResult]) -> Ticket | None:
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

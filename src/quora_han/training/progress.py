"""Training with a progress bar, and a record of the files that it read."""

from quora_han.base.files import Json
from quora_han.base.logs import progress_bar
from quora_han.jobs.scheduler import Scheduler
from quora_han.runs.inputs import input_record
from quora_han.training.prepare import Preparation
from quora_han.training.teaching import TaughtTraining

BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


class WatchedTraining(TaughtTraining):
    def record(self, prepared: Preparation) -> Json:
        inputs = [input_record(*source) for source in prepared.dataset.sources]
        return super().record(prepared) | {"inputs": inputs}

    def cross_validate(self, prepared: Preparation, plan: list, resumed: bool) -> list:
        with progress_bar("train", 1, bar_format=BAR_FORMAT, smoothing=0) as self.bar:
            return super().cross_validate(prepared, plan, resumed)

    def show(self, scheduler: Scheduler) -> None:
        if not self.bar.disable:
            self.bar.n = share_done(scheduler)
            self.bar.refresh()


def share_done(scheduler: Scheduler) -> float:
    planned = scheduler.planned()
    left = sum(model.share * len(scheduler.missing[model]) for model in planned)
    for ticket, worker in scheduler.dispatcher.running.values():
        left -= 0 if ticket.job.probe else ticket.job.share * worker.progress()
    return min(1, max(0, 1 - left / (scheduler.folds * sum(model.share for model in planned) or 1)))

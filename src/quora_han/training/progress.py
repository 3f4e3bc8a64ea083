"""Training with a progress bar, and a full record of what it read."""

import time

from tqdm import tqdm

from quora_han.base.files import Json
from quora_han.base.logs import LISTENERS, progress_bar
from quora_han.jobs.scheduler import Scheduler
from quora_han.runs.provenance import data_record, maker_record
from quora_han.training.notebook import NotebookBar, tell_reader
from quora_han.training.prepare import Preparation
from quora_han.training.recorded import RecordedPreparation
from quora_han.training.teaching import TaughtTraining

BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


def training_bar() -> tqdm:
    if tell_reader in LISTENERS.get():
        return NotebookBar(desc="train", total=1, bar_format=BAR_FORMAT.replace("|{bar}|", ","))
    return progress_bar("train", 1, bar_format=BAR_FORMAT, smoothing=0)


class WatchedTraining(TaughtTraining):
    preparation, next_drawing = RecordedPreparation, 0.0

    def record(self, prepared: Preparation) -> Json:
        return maker_record() | data_record(prepared.dataset) | super().record(prepared)

    def cross_validate(self, prepared: Preparation, plan: list, resumed: bool) -> list:
        with training_bar() as self.bar:
            complete = super().cross_validate(prepared, plan, resumed)
            self.bar.n = 1
        return complete

    def show(self, scheduler: Scheduler) -> None:
        if not self.bar.disable and (began := time.monotonic()) > self.next_drawing:
            self.bar.n = share_done(scheduler)
            self.bar.refresh()
            self.next_drawing = began + 20 * (
                time.monotonic() - began
            )  # A long plan is slow to sum.


def share_done(scheduler: Scheduler) -> float:
    planned = scheduler.planned()
    done = sum(model.share * len(scheduler.done[model]) for model in planned)
    for ticket, worker in scheduler.dispatcher.running.values():
        done += 0 if ticket.job.probe else ticket.job.share * worker.progress()
    return min(1, done / (scheduler.folds * sum(model.share for model in planned) or 1))

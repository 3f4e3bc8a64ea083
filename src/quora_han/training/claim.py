"""Claiming a run folder: how a command writes a run without ever losing earlier work.

Two promises hold, even if the process is killed at any point. A file that no run wrote is never
removed or replaced. An earlier run stays as it is until its replacement is whole.

Two files tell a folder's state. run.json is written first, and marks the folder as ours.
metrics.json is written last, and marks the run as finished.

`ClaimedFolder.claimed` locks the folder, refuses whatever would break a promise, and chooses where
the command writes. That is the folder itself, or a staging folder inside it:

    The folder holds             Option        The command writes in
    no work                      any           the folder itself
    an unfinished run            resume        the folder itself
    a finished run               resume        the staging folder, on a copy of that run
    either                       overwrite     the staging folder
    either, and staged work      resume        the staging folder, going on with that work

When the command succeeds, the staged run moves in. A move that was cut short is completed by the
next claim. When the command fails, a staged replacement with saved jobs stays, to be resumed, and
a staged copy is removed.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quora_han.core.errors import InputError, brief_list, option_name
from quora_han.core.files import Json, folder_lock, read_versioned_json, remove_all
from quora_han.core.logs import log
from quora_han.training.folder import RUN_ENTRIES, RUN_VERSION, RunFolder
from quora_han.training.plan import PlannedModel

STAGING = ".quora-han-next"
VERSION_1_SCRATCH = ".scratch"  # The scratch folder of a run in format 1.
PARTIAL = f".partial-{'[0-9a-f]' * 8}-*"  # The glob for a file that `atomic_path` is writing.
SAVED_JOB = re.compile(r"models/(?P<member>[^/]+)/seed(?P<seed>\d+)-fold(?P<fold>\d+)\.npz")
JOB_FOLDERS = ("models", "tensorboard")  # A run's other entries are all files.
TEST_OUTPUTS = ("test.csv", "submission.csv")  # Only a run with test rows writes these.


class ClaimedFolder(RunFolder):
    """A run folder on a user's machine, which may already hold a run or the user's own files."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.is_copy = False  # Whether this process filled it with a copy of a finished run.

    # What the folder holds.

    def read(self, name: str) -> Json:
        """One of the run's JSON files. A newer format than this release reads is refused."""
        return read_versioned_json(self.path / name, RUN_VERSION)

    def record(self) -> Json:
        """run.json in any format, since a newer release's run may be overwritten too."""
        return {"format_version": None} | json.loads((self.path / "run.json").read_bytes())

    def is_ours(self) -> bool:
        """Whether quora-han began a run here."""
        try:
            return self.record()["made_by"] == "quora-han"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def has_metrics(self) -> bool:
        """Whether a run's last file is here. Unlike `is_finished`, this needs no run.json."""
        return (self.path / "metrics.json").exists()

    def is_finished(self) -> bool:
        """Whether it holds a finished run."""
        return self.is_ours() and self.has_metrics()

    def has_work(self) -> bool:
        """Whether it holds anything worth keeping: a finished run, or at least one saved job."""
        return self.is_finished() or (self.is_ours() and bool(self.saved_folds()))

    def can_resume(self) -> bool:
        """Whether it holds work that training can go on with. A blend has no data digest."""
        return self.has_work() and bool(self.record().get("data_digest"))

    def saved_folds(self) -> defaultdict[PlannedModel, set[int]]:
        """The folds of each model that are on disk."""
        saved = defaultdict(set)
        for name in self.own_files():
            if job := SAVED_JOB.fullmatch(name):
                saved[PlannedModel(job["member"], int(job["seed"]))].add(int(job["fold"]))
        return saved

    def had_test_rows(self) -> bool:
        """Whether the run here had test rows. A run that does not say is taken to have had them."""
        with suppress(InputError, KeyError, TypeError):  # An unfinished run has no metrics.
            return bool(self.read("metrics.json")["rows"]["test"])
        inputs = self.record().get("inputs")
        return not inputs or any(file["role"] == "test" for file in inputs)

    def leftovers(self) -> list[Path]:
        """What a killed command leaves behind: its scratch folder, and half-written files."""
        patterns = [self.scratch.name, PARTIAL]
        patterns += [f"{folder}/*/{PARTIAL}" for folder in JOB_FOLDERS]
        if self.is_ours() and not self.is_finished() and self.record()["format_version"] == 1:
            patterns.append(VERSION_1_SCRATCH)
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    # Claiming it.

    @contextmanager
    def claimed(
        self, *, resume: bool = False, overwrite: bool = False, aside: bool = False
    ) -> Iterator["ClaimedFolder"]:
        """Be the folder's only writer, and yield the folder in which to write the run.

        With `aside`, that is always the staging folder, so nothing appears here until it is whole.
        """
        if resume and overwrite:
            raise InputError(
                f"Pass {option_name('resume')} or {option_name('overwrite')}, not both."
            )
        is_new = not self.path.exists()
        staging = ClaimedFolder(self.path / STAGING)
        with folder_lock(self.path):
            if staging.has_metrics():  # An earlier command was killed while it moved its run in.
                self.move_in(staging)
            self.refuse_to_destroy(resume, overwrite)
            self.tidy(staging)
            try:
                target = self.choose_target(staging, overwrite, aside)
                yield target
                if target is staging:
                    self.move_in(staging)
            except InputError as error:
                if not staging.is_copy:
                    raise
                # The copy is about to be removed, so the message must name the original's files.
                raise InputError(str(error).replace(f"/{STAGING}", "")) from None
            finally:
                self.tidy(staging)
                if staging.has_work():
                    log.info(
                        "%s keeps its earlier run. To finish the new one, pass %s instead",
                        self.path,
                        option_name("resume"),
                    )
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def refuse_to_destroy(self, resume: bool, overwrite: bool) -> None:
        """Raise an InputError if writing here would cost work or files without the user's leave."""
        if names := self.files_in_the_way():
            raise InputError(
                f"{self.path}: holds files that are not a run's, and a run would replace "
                f"{brief_list(names)}. Choose another folder, or move them."
            )
        if overwrite:
            return
        remedy = f"Choose another folder, or pass {option_name('overwrite')}."
        contents = set(self.path.iterdir()) - {*self.leftovers(), self.path / STAGING}
        if contents and not self.is_ours():
            raise InputError(f"{self.path}: holds files that are not a run's. {remedy}")
        if resume or not self.has_work():
            return
        if self.is_finished():
            raise InputError(f"{self.path}: holds a finished run. {remedy}")
        raise InputError(
            f"{self.path}: holds an unfinished run. Pass {option_name('resume')} to go on, or "
            f"{option_name('overwrite')} to start again."
        )

    def files_in_the_way(self) -> list[str]:
        """The user's own files and folders that have a name which a run needs."""
        # A folder where a run has a file, or the other way round, cannot be a run's.
        wrong_kind = [
            name
            for name in RUN_ENTRIES
            if (self.path / name).exists() and (self.path / name).is_dir() != (name in JOB_FOLDERS)
        ]
        if not self.is_ours():
            return wrong_kind + self.own_files()
        if self.had_test_rows():
            return wrong_kind
        return wrong_kind + [name for name in TEST_OUTPUTS if (self.path / name).exists()]

    def tidy(self, staging: "ClaimedFolder") -> None:
        """Remove the leftovers, and the staging folder unless it holds a run to finish or move."""
        is_unfinished_replacement = self.has_work() and not staging.is_copy and staging.can_resume()
        if is_unfinished_replacement or staging.has_metrics():
            remove_all([*self.leftovers(), *staging.leftovers()])
        else:
            remove_all([*self.leftovers(), staging.path])

    def choose_target(
        self, staging: "ClaimedFolder", overwrite: bool, aside: bool
    ) -> "ClaimedFolder":
        """Return this folder or `staging`, ready to write in, by the table at the top."""
        if aside or (overwrite and self.has_work()) or staging.has_work():
            staging.path.mkdir(exist_ok=True)
            return staging
        if self.is_finished():
            staging.copy_from(self)
            return staging
        return self

    def copy_from(self, run: "ClaimedFolder") -> None:
        """Become a copy of a finished run, but without metrics.json, so as to be unfinished."""
        self.is_copy = True
        names = [name for name in run.own_files() if name not in ("metrics.json", "run.json")]
        # With run.json last, a copy that is cut short does not count as ours, and is removed.
        for name in [*names, "run.json"]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(run.path / name, self.path / name)

    def move_in(self, staging: "ClaimedFolder") -> None:
        """Replace the run here with the finished one in `staging`.

        After a kill at any point, a second call completes the move. The new run.json moves first,
        once the old run is gone, so its absence from `staging` shows that the files here are new.
        metrics.json moves last, so `staging` has it for as long as the move is incomplete.
        """
        if (staging.path / "run.json").exists():
            self.remove_run_but_record()
            (staging.path / "run.json").replace(self.path / "run.json")
        for name in reversed(staging.own_files()):  # That list starts with metrics.json.
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging.path / name, self.path / name)
        remove_all([staging.path])

    def remove_run_but_record(self) -> None:
        """Remove the run's files and emptied folders. run.json stays, to keep the folder ours."""
        files = [self.path / name for name in self.own_files() if name != "run.json"]
        remove_all(files)
        for folder in {file.parent for file in files} - {self.path}:
            with suppress(OSError):  # It stays if the user keeps files in it.
                os.removedirs(folder)

"""Taking a run folder for writing. Only our own files go, and only once the new run is whole."""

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

STAGE, PARTIAL = ".quora-han-next", f".partial-{'[0-9a-f]' * 8}-*"
SAVED_JOB = re.compile(r"models/([^/]+)/seed(\d+)-fold(\d+)\.npz")
JOB_FOLDERS, OF_TEST_ROWS = ("models", "tensorboard"), ("test.csv", "submission.csv")


class ClaimedFolder(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.origin = path  # For a copy, the run that it was made from.

    def read(self, name: str) -> Json:
        return read_versioned_json(self.path / name, RUN_VERSION)

    def record(self) -> Json:
        """Of any version, since a newer run may be overwritten too."""
        return {"format_version": None} | json.loads((self.path / "run.json").read_bytes())

    def is_ours(self) -> bool:
        try:
            return self.record()["made_by"] == "quora-han"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def saved_folds(self) -> defaultdict[PlannedModel, set[int]]:
        saved = defaultdict(set)
        for job in filter(None, map(SAVED_JOB.fullmatch, self.own_files())):
            saved[PlannedModel(job[1], int(job[2]))].add(int(job[3]))
        return saved

    def is_finished(self) -> bool:
        return self.is_ours() and (self.path / "metrics.json").exists()

    def has_work(self) -> bool:
        return self.is_finished() or (self.is_ours() and bool(self.saved_folds()))

    def leftovers(self) -> list[Path]:
        places = [self.scratch.name, PARTIAL, *(f"{name}/*/{PARTIAL}" for name in JOB_FOLDERS)]
        if self.is_ours() and not self.is_finished() and self.record()["format_version"] == 1:
            places.append(".scratch")
        return [path for place in places for path in self.path.glob(place)]

    def can_resume(self) -> bool:
        return self.has_work() and bool(self.record().get("data_digest"))  # Not a blend.

    @contextmanager
    def claimed(
        self, *, resume: bool = False, overwrite: bool = False, aside: bool = False
    ) -> Iterator["ClaimedFolder"]:
        """Be the only writer, and yield where to write: here, or `aside` if there is work here."""
        if resume and overwrite:
            raise InputError(
                f"Pass {option_name('resume')} or {option_name('overwrite')}, not both."
            )
        is_new, stage = not self.path.exists(), ClaimedFolder(self.path / STAGE)
        with folder_lock(self.path):
            if (stage.path / "metrics.json").exists():  # Its move was cut short.
                self.take_over(stage)
            self.refuse_to_destroy(resume, overwrite)
            self.tidy(stage)
            try:
                if aside or (self.has_work() and overwrite) or stage.has_work():
                    stage.path.mkdir(exist_ok=True)
                elif self.is_finished():
                    stage.copy_of(self)
                yield stage if (is_aside := stage.path.exists()) else self
                if is_aside:
                    self.take_over(stage)
            except InputError as error:
                if stage.origin == stage.path:
                    raise
                raise InputError(str(error).replace(f"/{STAGE}", "")) from None  # The copy goes.
            finally:
                self.tidy(stage)
                if stage.has_work():
                    kept = f"{self.path} keeps its earlier run"
                    log.info(
                        "%s. To finish the new one, pass %s instead", kept, option_name("resume")
                    )
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def tidy(self, stage: "ClaimedFolder") -> None:
        """An interrupted replacement stays, to be resumed."""
        is_new_work = self.has_work() and stage.origin == stage.path and stage.can_resume()
        is_kept = is_new_work or (stage.path / "metrics.json").exists()
        remove_all(self.leftovers() + (stage.leftovers() if is_kept else [stage.path]))

    def copy_of(self, run: "ClaimedFolder") -> None:
        """An unfinished one. It counts as ours only once its last file, run.json, is there."""
        self.origin = run.path
        for name in sorted(set(run.own_files()) - {"metrics.json"}, key="run.json".__eq__):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(run.path / name, self.path / name)

    def take_over(self, stage: "ClaimedFolder") -> None:
        """Move the finished run in. After a kill at any point, this completes it when run again."""
        if (stage.path / "run.json").exists():
            old = [self.path / name for name in self.own_files() if name != "run.json"]
            remove_all(old)
            for folder in {path.parent for path in old} - {self.path}:
                with suppress(OSError):  # The user's own files keep it.
                    os.removedirs(folder)
            (stage.path / "run.json").replace(self.path / "run.json")
        for name in reversed(stage.own_files()):  # metrics.json goes last.
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(stage.path / name, self.path / name)
        remove_all([stage.path])

    def files_in_the_way(self) -> list[str]:
        """Those that have the name of a run's file, though no run wrote them."""
        present = (name for name in RUN_ENTRIES if (self.path / name).exists())
        misfits = [name for name in present if (self.path / name).is_dir() != (name in JOB_FOLDERS)]
        if not self.is_ours():
            return misfits + self.own_files()
        untested = OF_TEST_ROWS * (not self.had_test_rows())
        return misfits + [name for name in untested if (self.path / name).exists()]

    def had_test_rows(self) -> bool:
        with suppress(InputError, KeyError, TypeError):
            return bool(self.read("metrics.json")["rows"]["test"])
        inputs = self.record().get("inputs")
        return not inputs or any(one["role"] == "test" for one in inputs)

    def refuse_to_destroy(self, resume: bool, overwrite: bool) -> None:
        go_on, replace = option_name("resume"), option_name("overwrite")
        others = set(self.path.iterdir()) - {*self.leftovers(), self.path / STAGE}
        if names := self.files_in_the_way():
            cause = (
                f"holds files that are not a run's, and a run would replace {brief_list(names)}. "
                "Choose another folder, or move them"
            )
        elif overwrite:
            return
        elif others and not self.is_ours():
            cause = f"holds files that are not a run's. Choose another folder, or pass {replace}"
        elif resume or not self.has_work():
            return
        elif self.is_finished():
            cause = f"holds a finished run. Choose another folder, or pass {replace}"
        else:
            cause = f"holds an unfinished run. Pass {go_on} to go on, or {replace} to start again"
        raise InputError(f"{self.path}: {cause}.")

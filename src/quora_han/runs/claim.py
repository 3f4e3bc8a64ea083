"""Taking a run folder for writing, without destroying anything of value."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json, read_versioned_json, remove_all
from quora_han.base.locks import folder_lock
from quora_han.runs.folder import RUN_VERSION, RunFolder


class ClaimedFolder(RunFolder):
    def read(self, name: str) -> Json:
        return read_versioned_json(self.path / name, RUN_VERSION)

    def is_ours(self) -> bool:
        try:
            return json.loads((self.path / "run.json").read_bytes())["made_by"] == "quora-han"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def is_finished(self) -> bool:
        return self.is_ours() and (self.path / "metrics.json").exists()

    def has_work(self) -> bool:
        return self.is_finished() or (self.is_ours() and any(self.path.glob("models/*/seed*.npz")))

    def leftovers(self) -> list[Path]:
        places = (".scratch", ".partial-*", "models/*/.partial-*", "tensorboard/*/.partial-*")
        return [path for place in places for path in self.path.glob(place)]

    @contextmanager
    def claimed(self, *, resume: bool = False, overwrite: bool = False) -> Iterator[None]:
        """Be the folder's only writer, after making sure that nothing of value is in the way."""
        if resume and overwrite:
            raise InputError("--resume keeps a run and --overwrite discards it. Choose one.")
        is_new = not self.path.exists()
        with folder_lock(self.path):
            if not overwrite:
                self.refuse_to_destroy(resume)
            remove_all(self.leftovers())
            try:
                yield
            finally:
                remove_all(self.leftovers())
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def refuse_to_destroy(self, resume: bool) -> None:
        if not self.is_ours() and set(self.path.iterdir()) - set(self.leftovers()):
            cause = "holds files that are not a run's. Choose another folder, or pass --overwrite"
        elif resume or not self.has_work():
            return
        elif self.is_finished():
            cause = "holds a finished run. Choose another folder, or pass --overwrite"
        else:
            cause = "holds an unfinished run. Pass --resume to go on, or --overwrite to start again"
        raise InputError(f"{self.path}: {cause}.")

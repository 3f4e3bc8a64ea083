"""The kernel's entry: train on what Kaggle has mounted, and leave submission.csv and run/.

The loader in kernel/kernel.py unpacks the package and calls `run_kernel`. Whatever this module
imports, directly or not, travels in that file.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from quora_han.core.config import combine_settings
from quora_han.core.errors import InputError, RunError, in_notebook
from quora_han.core.files import Json, atomic_path
from quora_han.core.logs import log, log_only_to
from quora_han.core.plugins import add_network, load_plugin, plugins_for_workers
from quora_han.core.process import KERNEL_INPUT, configure_process, process_start
from quora_han.core.settings import ADDED_PARTS, PLUGIN_HINT, Settings
from quora_han.core.watchdog import Watchdog
from quora_han.data.dataset import Dataset
from quora_han.data.input_files import stored_as, tables_for
from quora_han.data.inputs import read_inputs
from quora_han.data.vector_sets import VectorSets, by_set_name
from quora_han.data.vector_store import is_store, open_store
from quora_han.models.catalog import learner_class
from quora_han.models.encoders import find_encoder
from quora_han.training.folder import RunFolder
from quora_han.training.results import run_summary
from quora_han.training.stages import Training
from quora_han.training.teaching import teachers_by_student
from quora_han.training.workers import local_workers

QUORA = "quora-insincere-questions-classification"
KAGGLE_INPUT = "/kaggle/input"
RUN_FOLDER = Path("run")
SUBMISSION = Path("submission.csv")
# A smoke test leaves this file, by which `kaggle submit` knows to refuse its output.
SMOKE_MARKER = "SMOKE_TEST.txt"
# Kaggle mounts a dataset in one of these places under the input folder.
DATASET_PLACES = ("*", "datasets/*/*")
# An error about a missing source lists these paths, up to the limit.
LISTED_PLACES = ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
MOST_LISTED_PATHS = 60

# What a kernel does, given its settings, the start of its time budget and its competition.
Work = Callable[[Settings, float, str], None]


@dataclass(frozen=True)
class Kernel:
    """The choices at the top of kernel/kernel.py, and the unpacked files of its plug-ins."""

    competition: str
    preset: str
    overrides: Json
    networks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    plugins: Sequence[Path] = ()


def run_kernel(work: Work, kernel: Kernel, loaded_at: float, *, has_file: bool) -> None:
    """Do the kernel's work in the current folder, as a script or as a notebook cell.

    `loaded_at` is when the loader began, on the `time.monotonic` clock, and `has_file` says
    whether the loader runs from a file. A failure that the user can mend is logged without a
    traceback, and raises SystemExit. That ends a script, but in a notebook only the cell.
    """
    configure_process()
    os.environ[KERNEL_INPUT] = str(input_root())
    if has_file and not in_notebook():
        watchdog = Watchdog()
        watchdog.exit(exit_code_of(work, kernel, process_start(), watchdog))
    # A cell has no watchdog, which would end the notebook's whole process at the budget.
    with main_module_hidden():
        code = exit_code_of(work, kernel, loaded_at, None)
    if code:
        raise SystemExit(code)


def exit_code_of(work: Work, kernel: Kernel, started: float, watchdog: Watchdog | None) -> int:
    """Do the work. Return 0, 2 for a fault in the settings or the inputs, or else 1."""
    try:
        add_own_parts(kernel)
        settings = kernel_settings(kernel)
        if watchdog:
            watchdog.arm(started, settings.time_budget)
        work(settings, started, kernel.competition)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error)
        if SUBMISSION.exists():
            log.error("The submission.csv in this folder is from an earlier run.")
        return 2 if isinstance(error, InputError) else 1
    return 0


@contextmanager
def main_module_hidden() -> Iterator[None]:
    """Keep new workers from importing the program that runs the cell, as they would by default."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def add_own_parts(kernel: Kernel) -> None:
    """Let the settings choose the user's networks, and whatever the plug-ins add."""
    for name, network in kernel.networks.items():
        add_network(name)(network)
    for path in kernel.plugins:
        load_plugin(path)


def kernel_settings(kernel: Kernel) -> Settings:
    """Combine and check the preset and its overrides. Any teachers label the test texts."""
    try:
        settings = combine_settings(kernel.preset, kernel.overrides)
        has_teachers = bool(teachers_by_student(settings))
    except InputError as error:
        # A kernel has no command line, so advice about --plugin would mislead.
        cause = str(error).replace(PLUGIN_HINT, "").strip()
        raise InputError(
            f"{cause} Edit KERNEL_PRESET or KERNEL_SETTINGS at the top of the kernel."
        ) from None
    if kernel.overrides.get("teach_on_test", has_teachers) != has_teachers:
        raise InputError(
            "In a kernel, teachers label the texts of test.csv, and teach_on_test is true exactly "
            "when a member has a teacher. Remove it from KERNEL_SETTINGS."
        )
    if settings.members and "model" in kernel.overrides and "members" not in kernel.overrides:
        log.warning(
            'all %d members of the %s preset take model=%s. To train one, use "standard"',
            len(settings.members),
            kernel.preset,
            settings.model,
        )
    return settings.with_shared({"teach_on_test": has_teachers})


def make_submission(settings: Settings, started: float, competition: str) -> None:
    """Train, copy the run's submission to where Kaggle looks for it, and print the scores."""
    metrics = kernel_training(settings, started, competition).run()
    with atomic_path(SUBMISSION) as copy:
        shutil.copyfile(RUN_FOLDER / SUBMISSION, copy)
    print(run_summary(RUN_FOLDER, metrics, settings))


def kernel_training(settings: Settings, started: float, competition: str) -> Training:
    """A training that reads the mounts, uses every GPU and core, and replaces an earlier run."""
    if any(RUN_FOLDER.glob("[!.]*")) and not (RUN_FOLDER / "run.json").exists():
        raise InputError(f"{RUN_FOLDER}: holds files that are not a run's. Move them away.")
    read = partial(read_mounts, input_root(), settings, competition)
    open_workers = partial(local_workers, workers=None, set_up=worker_set_up(settings))
    return Training(RunFolder(RUN_FOLDER), settings, read, open_workers, started)


def worker_set_up(settings: Settings) -> Callable[[], None] | None:
    """What each worker process calls first, or None if the jobs must stay in this process."""
    chosen: set[str] = set()
    for member in settings.named_members().values():
        chosen.update([member.model, member.loss, *member.text_rules])
    if not any(chosen & parts.keys() for parts in ADDED_PARTS.values()):
        return configure_process  # No code of the user's has to reach the workers.
    try:
        return plugins_for_workers()
    except InputError:
        log.warning(
            "your code holds an object that cannot be sent to the workers, so one process and one "
            "GPU do the work. Make that object inside your function"
        )
        return None


def input_root() -> Path:
    """The folder under which the competition and the datasets are mounted."""
    return Path(os.environ.get("KAGGLE_INPUT_DIR") or KAGGLE_INPUT)


def read_mounts(root: Path, settings: Settings, slug: str = QUORA) -> tuple[Dataset, VectorSets]:
    """Check that every source which the settings need is attached, and then read the tables."""
    folder = competition_folder(root, slug, settings)
    stores = attached_stores(root)
    log.info("inputs: %s", ", ".join(map(str, [folder, *stores])))
    vector_sets = VectorSets(by_set_name(map(open_store, stores)), folder)
    for member in settings.named_members().values():
        learner = learner_class(member)
        if learner.needs_vectors(member):
            require_vectors(root, vector_sets, member)
        if learner.needs_encoder(member):
            require_encoder(root, member)
    return read_inputs(folder, settings, require_test=True), vector_sets


def competition_folder(root: Path, slug: str, settings: Settings) -> Path:
    """The folder with the competition's tables, in whichever of Kaggle's layouts it is."""

    def has_table(folder: Path, role: str) -> bool:
        name = getattr(settings, f"{role}_file")
        return bool(stored_as(folder, name) if name else tables_for(folder, role))

    for folder in (root / slug, root / "competitions" / slug, root):
        if has_table(folder, "train") and has_table(folder, "test"):
            return folder
    raise missing_source(
        root,
        f"Found no {settings.train_file or 'train.csv'} and {settings.test_file or 'test.csv'} of "
        f'{slug}. Attach the whole competition, or name its files under "train_file" and '
        '"test_file" in KERNEL_SETTINGS.',
    )


def attached_stores(root: Path) -> list[Path]:
    """The vector stores among the datasets. One that a link shows in two layouts counts once."""
    mounts = {path.resolve() for pattern in DATASET_PLACES for path in root.glob(pattern)}
    return sorted(filter(is_store, mounts))


def require_vectors(root: Path, vector_sets: VectorSets, member: Settings) -> None:
    """Refuse a member whose word vectors are not attached."""
    if not vector_sets.sets:
        raise missing_source(
            root,
            f"Found neither embeddings.zip in {vector_sets.folder} nor a vector store. Attach "
            "the whole competition or a store (`quora-han kaggle push --vectors STORE`), or do "
            'without: KERNEL_PRESET = "tfidf".',
        )
    try:
        vector_sets.weights_for(member)
    except InputError:
        raise missing_source(
            root,
            f"The settings ask for the vectors {', '.join(member.vectors)}, and the attached ones "
            f'are {", ".join(vector_sets.sets)}. Name some of those under "vectors" in '
            "KERNEL_SETTINGS, or attach a store (`quora-han kaggle push --vectors STORE`).",
        ) from None


def require_encoder(root: Path, member: Settings) -> None:
    """Refuse a member whose encoder is not attached, unless the internet is on and has it."""
    try:
        with log_only_to():  # Training looks it up again, and logs what it finds.
            find_encoder(member.encoder, member.encoder_revision)
    except InputError:
        revision = f" at revision {member.encoder_revision}" if member.encoder_revision else ""
        raise missing_source(
            root,
            f"The encoder {member.encoder}{revision} is not attached. Attach a source with its "
            "config.json, tokeniser and weights (`quora-han kaggle push` does), or "
            'choose a preset without an encoder: KERNEL_PRESET = "ensemble".',
        ) from None


def missing_source(root: Path, message: str) -> InputError:
    """An error that ends with a list of what is mounted."""
    paths = sorted(str(path.relative_to(root)) for at in LISTED_PLACES for path in root.glob(at))
    listed = "\n  ".join(paths[:MOST_LISTED_PATHS]) or "nothing"
    return InputError(
        f"{message} If it is attached, run again: a first run sometimes finds a new source "
        f"missing.\nMounted under {root}:\n  {listed}"
    )

"""A competition's files as Kaggle mounts them."""

from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.logs import log
from quora_han.learners.learner import learner_class
from quora_han.settings.catalog import ANY_TABLES, QUORA_TABLES, find_part
from quora_han.settings.settings import RUN_WIDE_KEYS, RunSettings, Settings
from quora_han.tables.dataset import Dataset, find_table
from quora_han.vectors.sources import VectorShelf, by_set_name
from quora_han.vectors.store import is_store, open_store

QUORA = "quora-insincere-questions-classification"
SMOKE_MARKER = "SMOKE_TEST.txt"
MOUNT_LISTING_LIMIT = 60


def table_reader(competition: str, settings: Settings) -> str:
    """Quora's own columns need only a few lines, which keeps its kernel short."""
    endings = ("_column", "_label", "encoding", "header", "quoting")
    keys = [key for key in RUN_WIDE_KEYS if key.endswith(endings)]
    is_plain = all(getattr(settings, key) == getattr(RunSettings, key) for key in keys)
    is_quora = competition == QUORA and is_plain and settings.task in ("auto", "binary")
    return QUORA_TABLES if is_quora else ANY_TABLES


def missing_mount(root: Path, cause: str) -> InputError:
    patterns = ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
    found = sorted(f"  {path.relative_to(root)}" for each in patterns for path in root.glob(each))
    listed = "\n".join(found[:MOUNT_LISTING_LIMIT]) or "  nothing"
    return InputError(
        f"{cause} Attach the whole competition. If it is attached, run again: a first run "
        f"sometimes finds a new source missing.\nMounted under {root}:\n{listed}"
    )


def read_mounts(root: Path, settings: Settings, slug: str = QUORA) -> tuple[Dataset, VectorShelf]:
    """Find the competition and any attached vector stores, in each of Kaggle's layouts."""
    places = (root / slug, root / "competitions" / slug, root)
    folder = next((place for place in places if find_table(place, "train")), root)
    if not (find_table(folder, "train") and find_table(folder, "test")):
        raise missing_mount(root, f"Found no train.csv and test.csv of {slug}.")
    # One mount can show up in two layouts, through a link.
    mounts = {path.resolve() for pattern in ("*", "datasets/*/*") for path in root.glob(pattern)}
    stores = sorted(filter(is_store, mounts))
    log.info("inputs: %s", ", ".join(map(str, [folder, *stores])))
    shelf = VectorShelf(by_set_name(map(open_store, stores)), folder)
    members = settings.named_members()
    if not shelf.sets and any(learner_class(member).uses_vectors for member in members.values()):
        raise missing_mount(root, f"Found neither embeddings.zip in {folder} nor a vector store.")
    return find_part(table_reader(slug, settings))(folder, settings), shelf

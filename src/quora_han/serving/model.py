"""An exported model, opened and ready to predict without TensorFlow, the run or its vectors.

It reads texts exactly as a run does, but with less work on each call, since a server often
asks about one question at a time.
"""

import zipfile
from collections.abc import Callable
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import cast

import numpy as np

from quora_han.core.config import VERSION_2_VALUES
from quora_han.core.errors import InputError
from quora_han.core.files import Json, check_version
from quora_han.core.settings import Member, Settings
from quora_han.data.corpus import Corpus
from quora_han.data.rows import Rows
from quora_han.data.text_rules import TextRules, split_chunk, split_sentences
from quora_han.data.vector_lookup import WordVectors, spellings
from quora_han.data.vector_store import IndexedStore
from quora_han.models.encoder_sources import open_network
from quora_han.models.features import Texts, shared
from quora_han.models.sentence_encoder import EncoderChoice, SentenceEncoder
from quora_han.serving.file import (
    LABELLED_HASHES,
    MODEL_HEADER,
    MODEL_VERSION,
    ModelHeader,
    PartReader,
    compact_store,
)
from quora_han.serving.members import MEMBER_KINDS, Networks
from quora_han.serving.scorer import MemberView, Scorer
from quora_han.tasks.blend import Blend
from quora_han.tasks.catalog import named_task

LONE_TEXT_CHARS = 400  # A single text up to this long is read as a `LoneText`.
CACHED_SPLITS = 5000  # Most of a question's words are common ones, so their splits are kept.
MAX_CAUSE_CHARS = 200  # How much of another library's error a message quotes.

cached_split_chunk = lru_cache(CACHED_SPLITS)(split_chunk)


# Pickles of a model name this function, so it must keep its name and its module.
def load_model(path: Path | str) -> "Model":
    """Open a file that `quora-han export` wrote.

    The model offers `predict_proba`, `predict`, `decide`, `best_classes` and `classes`. Opening it
    runs no code from the file, and a missing or damaged file raises InputError.
    """
    path = Path(path)
    if not path.is_file():
        cause = "a folder, not a model's file" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}. Make one with `quora-han export RUN --out MODEL`.")
    # Opened outside the `try`, so that a lack of permission is not reported as damage.
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return Model(path, PartReader(archive))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            cause = " ".join(str(error).split())[:MAX_CAUSE_CHARS]
            raise InputError(
                f"{path}: damaged, or not an exported model ({cause}). "
                "Copy it again, or make it with `quora-han export RUN --out MODEL`."
            ) from None


class Model(Scorer):
    """An exported model. It is all in memory and never changes, so threads and forks may share it.

    It pickles as its path, so the file must be there when the pickle is loaded.
    """

    chunk_chars = 1_000_000  # The characters of text that are scored at a time.

    def __init__(self, path: Path, parts: PartReader) -> None:
        header: ModelHeader = parts.json(MODEL_HEADER)
        check_version(path, header["format_version"], MODEL_VERSION)
        self.origin = path
        self.file = path.resolve()
        self.classes = list(header["classes"])
        self.threshold = header["threshold"]
        self.prior = header.get("prior")
        self.inputs = header.get("inputs", [])
        has_hashes = LABELLED_HASHES in parts
        self.labelled = parts.array(LABELLED_HASHES) if has_hashes else np.empty(0, np.uint32)
        self.settings = Settings(**header["reading"])
        self.task = named_task(
            header["task"], tuple(self.classes), self.settings, header.get("units")
        )
        self.blend = Blend(**header["blend"], task=self.task)
        self.stores = {
            name: compact_store(path, name, parts.within(f"vectors/{index}"))
            for index, name in enumerate(header["vectors"])
        }
        self.members = [
            Member.from_flat(VERSION_2_VALUES | with_tuples(entry["settings"]))
            for entry in header["members"]
        ]
        self.predictors = [
            MEMBER_KINDS[entry["kind"]](member, parts.within(f"members/{member.name}"))
            for entry, member in zip(header["members"], self.members, strict=True)
        ]
        self.encoders = {
            folder: SentenceEncoder(parts.within(f"encoders/{folder}").files(), open_network)
            for folder in header.get("encoders", [])
        }
        # A first prediction shows whether the parts fit together, and builds the stores' indexes.
        self.predict(Rows.blank(self.settings, text="Do its parts fit?"))
        for encoder in self.encoders.values():
            encoder.files = {}  # Its network has loaded, and has its own copy of the weights.

    def __repr__(self) -> str:
        return f"load_model({str(self.file)!r})"

    def __reduce__(self) -> tuple[Callable[[Path], "Model"], tuple[Path]]:
        return load_model, (self.file,)

    def holds(self, path: Path) -> bool:
        """Whether `path` is the model's own file."""
        return path.resolve() == self.file

    def input_digests(self) -> list[str]:
        """Those in the header. A version 1 model has none."""
        return self.inputs

    def labelled_hashes(self) -> np.ndarray:
        """Those in the file."""
        return self.labelled

    def member_views(self) -> list[MemberView]:
        """The graphs give only logits, so no member has attention to show."""
        return [
            MemberView(member, isinstance(predictor, Networks))
            for member, predictor in zip(self.members, self.predictors, strict=True)
        ]

    def texts(self, rows: Rows) -> Texts:
        """Wrap the rows for the members to read, in the quickest way for their number."""
        strings = rows.every_text()
        is_lone = len(strings) == 1 and len(strings[0]) <= LONE_TEXT_CHARS
        kind = LoneText if is_lone else ServedTexts
        return kind(rows, self.members, self.stores.__getitem__, self.encoder)

    def encoder(self, choice: EncoderChoice) -> SentenceEncoder:
        """A frozen encoder that the file holds."""
        return self.encoders[choice.folder]

    def member_probabilities(self, texts: Texts) -> np.ndarray:
        """Each member's mean over its folds and seeds, as (rows, outputs, members)."""
        means = [
            self.task.probabilities(predictor.logits(texts)).mean(axis=0)
            for predictor in self.predictors
        ]
        return np.stack(means, axis=-1)


def with_tuples(settings: Json) -> Json:
    """Settings from JSON, with its lists turned back into tuples."""
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()
    }


class ServedTexts(Texts):
    """Texts whose vectors come from indexed stores, which are cheap to ask more than once."""

    @shared
    def vector_set(self, name: str) -> WordVectors:
        """A set's vectors for every member's words. Only unknown words need other spellings."""
        store = cast(IndexedStore, self.vector_source(name))
        words: list[str] = []
        for member in self.members:
            words += self.corpus(TextRules.of(member)).vocabulary
        unknown_words = compress(words, store.rows_of(words) < 0)
        fallbacks = spellings(unknown_words, case_fallback=True)
        return WordVectors(store, list({*words, *fallbacks}))


class LoneText(ServedTexts):
    """One short text, for which `build_corpus` would take longer to set up than to tokenise."""

    def wordless(self) -> np.ndarray:
        """Whether no member finds a word in the text, as (1,)."""
        first_tokens = (self.corpus(TextRules.of(member)).tokens[0] for member in self.members)
        return np.array([not any(first_tokens)])  # Token 0 is the empty one.

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        """The text as `build_corpus` would read it, made with plain lists."""
        token_ids = {"": 0}
        tokens: list[int] = []
        sentence_offsets = [0]
        sentences = split_sentences(self.strings[0], rules, cached_split_chunk)
        for sentence in sentences[: rules.max_sentences]:
            for word in sentence[: rules.max_words]:
                tokens.append(token_ids.setdefault(word.text, len(token_ids)))
            sentence_offsets.append(len(tokens))
        if not tokens:  # A text without words is one sentence, which holds the empty token.
            tokens = [0]
            sentence_offsets = [0, 1]
        document_offsets = [0, len(sentence_offsets) - 1]
        return Corpus(
            list(token_ids),
            np.array(tokens, np.int32),
            np.array(sentence_offsets),
            np.array(document_offsets),
        )

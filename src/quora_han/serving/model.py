"""Texts as an exported model reads them: the same results, with less work for each call.

An exported model, opened.
"""

import zipfile
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import cast

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json, check_version
from quora_han.core.settings import Member, Settings
from quora_han.data.corpus import Corpus
from quora_han.data.text_rules import TextRules, split_chunk, split_sentences
from quora_han.data.vector_lookup import WordVectors, spellings
from quora_han.data.vector_store import IndexedStore
from quora_han.models.features import Texts, shared
from quora_han.serving.file import MODEL_HEADER, MODEL_VERSION, PartReader, compact_store
from quora_han.serving.members import MEMBER_KINDS
from quora_han.serving.predict import Scorer
from quora_han.tasks.blend import Blend
from quora_han.tasks.catalog import named_task

LONE_CHARS = 400
remembered_split = lru_cache(5000)(split_chunk)  # Most of a question's words are common ones.


class ServedTexts(Texts):
    @shared
    def vector_set(self, name: str) -> WordVectors:
        """An open store can be asked twice, so only unknown words need their other spellings."""
        store = cast(IndexedStore, self.vector_source(name))
        words = [word for m in self.members for word in self.corpus(TextRules.of(m)).vocabulary]
        others = spellings(compress(words, store.rows_of(words) < 0), case_fallback=True)
        return WordVectors(store, list({*words, *others}))


class LoneText(ServedTexts):
    """One short text, for which setting up a corpus's arrays would cost more than reading it."""

    def wordless(self) -> np.ndarray:
        return np.array([not any(self.corpus(TextRules.of(m)).tokens[0] for m in self.members)])

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        ids, tokens, offsets = {"": 0}, list[int](), [0]
        sentences = split_sentences(self.strings[0], rules, remembered_split)
        for sentence in sentences[: rules.max_sentences]:
            tokens += (ids.setdefault(word.text, len(ids)) for word in sentence[: rules.max_words])
            offsets.append(len(tokens))
        if not tokens:
            tokens, offsets = [0], [0, 1]
        documents = np.array([0, len(offsets) - 1])
        return Corpus(list(ids), np.array(tokens, np.int32), np.array(offsets), documents)


def with_tuples(values: Json) -> Json:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}


class Model(Scorer):
    """It is all in memory and never changes, so threads and forked processes may share it."""

    chunk_chars = 1_000_000

    def __init__(self, path: Path, parts: PartReader) -> None:
        self.path, header = path.resolve(), parts.json(MODEL_HEADER)
        check_version(path, header["format_version"], MODEL_VERSION)
        self.classes, self.threshold = list(header["classes"]), header["threshold"]
        self.settings, self.prior = Settings(**header["reading"]), header.get("prior")
        self.task = named_task(header["task"], tuple(self.classes), self.settings)
        self.blend = Blend(**header["blend"], task=self.task)
        self.stores = {
            name: compact_store(path, name, parts.within(f"vectors/{at}"))
            for at, name in enumerate(header["vectors"])
        }
        self.members = [Member(**with_tuples(entry["settings"])) for entry in header["members"]]
        self.readers = [
            MEMBER_KINDS[entry["kind"]](member, parts.within(f"members/{member.name}"))
            for entry, member in zip(header["members"], self.members, strict=True)
        ]
        self.predict(["Do its parts fit?"])  # This also builds the stores' indexes.

    def __repr__(self) -> str:
        return f"load_model({str(self.path)!r})"

    def __reduce__(self) -> tuple:
        return load_model, (self.path,)

    def holds(self, path: Path) -> bool:
        return path.resolve() == self.path

    def texts(self, strings: list[str]) -> Texts:
        kind = LoneText if len(strings) == 1 and len(strings[0]) <= LONE_CHARS else ServedTexts
        return kind(strings, self.members, self.stores.__getitem__)

    def member_probabilities(self, texts: Texts) -> np.ndarray:
        each = (self.task.probabilities(reader.logits(texts)) for reader in self.readers)
        return np.stack([of_models.mean(axis=0) for of_models in each], axis=-1)


def load_model(path: Path | str) -> Model:
    """Open a file that `quora-han export` wrote: `predict_proba`, `predict` and `classes`."""
    if not (path := Path(path)).is_file():
        cause = "a folder, not a model's file" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}. Make one with `quora-han export RUN --out MODEL`.")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return Model(path, PartReader(archive))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Those of ONNX Runtime have no other base class.
            raise InputError(
                f"{path}: damaged, or not an exported model ({' '.join(str(error).split()):.200}). "
                "Copy it again, or make it with `quora-han export RUN --out MODEL`."
            ) from None

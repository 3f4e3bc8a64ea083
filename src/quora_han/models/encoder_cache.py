"""Encodes a run's texts: each distinct one once, with progress, and never twice for one user."""

import hashlib
import math
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, counted
from quora_han.core.logs import log, progress_bar
from quora_han.data.rows import sized_chunks
from quora_han.models.encoder_sources import open_network
from quora_han.models.sentence_encoder import DESCRIPTION_FILE, EncoderChoice, SentenceEncoder

# Texts are encoded, and saved, about this many characters at a time.
CHUNK_CHARS = 60_000
TRIAL_SECONDS = 10  # After this long, the speed is known well enough to tell if time will run out.
LOCK_SECONDS = 60  # How long to wait for another process that is writing to the cache.


class TooSlowError(InputError):
    """The texts cannot be encoded before the deadline."""


class TrainingEncoder(SentenceEncoder):
    """The encoder as training uses it. Without a `cache` folder, nothing is kept.

    `deadline` is on the `time.monotonic` clock.
    """

    def __init__(
        self,
        choice: EncoderChoice,
        files: Mapping[str, bytes],
        cache: Path | None,
        deadline: float = math.inf,
    ) -> None:
        super().__init__(files, open_network)
        reading = hashlib.sha256(files[DESCRIPTION_FILE]).hexdigest()[:8]
        self.cache = EncodingCache(cache / f"{choice.folder}.{reading}.sqlite" if cache else None)
        self.deadline = deadline

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """As for any encoder. Work that is interrupted is not lost."""
        vectors = self.cache.read(list(dict.fromkeys(texts)))
        # In order of length, a chunk has many texts with the same number of tokens to batch.
        missing = sorted(dict.fromkeys(text for text in texts if text not in vectors), key=len)
        log.info("encoding %s; %d more from the cache", counted(len(missing), "text"), len(vectors))
        total = sum(len(text) + 1 for text in missing)
        began = time.monotonic()
        done = 0
        with progress_bar("encode", total, unit="char", unit_scale=True, delay=1) as bar:
            for chunk in sized_chunks(missing, len, CHUNK_CHARS):
                encoded = dict(zip(chunk, super().encode(chunk), strict=True))
                self.cache.write(encoded)
                vectors |= encoded
                size = sum(len(text) + 1 for text in chunk)
                bar.update(size)
                done += size
                self.check_time(time.monotonic() - began, done / total)
        return np.stack([vectors[text] for text in texts])

    def check_time(self, spent: float, share_done: float) -> None:
        """Stop as soon as it is clear that the rest would pass the deadline."""
        left = spent / share_done - spent
        now = time.monotonic()
        if left and now + left > self.deadline and (spent > TRIAL_SECONDS or now > self.deadline):
            raise TooSlowError(
                f"Encoding the texts would take {left:,.0f} s more, which leaves too little of "
                "time_budget. Raise it, lower train_rows, or use --preset tfidf."
            )


class EncodingCache:
    """Encodings in an SQLite file, by a digest of their text. Several processes may share it."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def read(self, texts: list[str]) -> dict[str, np.ndarray]:
        """The encodings of those of the texts that are in the cache."""
        found = {}
        if self.path:
            with self.faults_survived(), self.opened(self.path) as database:
                for text in texts:
                    query = "SELECT vector FROM encodings WHERE digest = ?"
                    if row := database.execute(query, [digest_of(text)]).fetchone():
                        found[text] = np.frombuffer(row[0], np.float32)
        return found

    def write(self, vectors: dict[str, np.ndarray]) -> None:
        """Add encodings, all of them or none."""
        if self.path:
            rows = [(digest_of(text), vector.tobytes()) for text, vector in vectors.items()]
            with self.faults_survived(), self.opened(self.path) as database:
                database.executemany("INSERT OR IGNORE INTO encodings VALUES (?, ?)", rows)

    @contextmanager
    def opened(self, path: Path) -> Iterator[sqlite3.Connection]:
        """The database, which is made if it is absent. The block is one transaction."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_SECONDS)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS encodings (digest PRIMARY KEY, vector)")
            yield database

    @contextmanager
    def faults_survived(self) -> Iterator[None]:
        """A cache that is damaged, full or read-only is given up, and costs only time."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            log.warning(f"{self.path}: encodings are not cached ({error}). It is safe to delete")
            self.path = None


def digest_of(text: str) -> bytes:
    """What stands for a text in the cache, which holds no text itself."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()

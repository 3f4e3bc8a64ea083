"""A pretrained encoder that is never trained: it turns each text into one vector of unit length.

An encoder is a few files, which a run and an exported model each hold once:

encoder.json       How it reads a text: its pooling, its prefix and its window.
tokenizer.json     Its tokeniser.
model.onnx         Its network, for ONNX Runtime; or else, for PyTorch,
config.json        its architecture, and
model.safetensors  its weights.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypedDict

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.settings import MemberSettings
from quora_han.data.vector_files import FoundVectors

DESCRIPTION_FILE = "encoder.json"
TOKENIZER_FILE = "tokenizer.json"
ONNX_FILE = "model.onnx"
# Word vectors are centred on this many of the tokeniser's own words, and scaled to GloVe's spread.
REFERENCE_WORDS = 400
WORD_VECTOR_DEVIATION = 0.35

# From the states of a batch, (windows, tokens, width), to one vector for each window.
POOLINGS: dict[str, Callable[[Any], Any]] = {
    "mean": lambda states: states.mean(axis=1),
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.max(axis=1),
    "lasttoken": lambda states: states[:, -1],
}


class EncoderDescription(TypedDict):
    """The content of encoder.json."""

    pooling: str  # One of POOLINGS.
    prefix: str  # What the encoder was trained to see before a text, such as "query: ".
    window: int  # The most tokens that it reads at once.


class EncoderChoice(NamedTuple):
    """Which encoder a member reads with. By the time of training, the revision is pinned."""

    name: str
    revision: str

    @classmethod
    def of(cls, member: MemberSettings) -> Self:
        """The member's."""
        return cls(member.encoder, member.encoder_revision)

    @property
    def folder(self) -> str:
        """What a run or an exported model calls the folder of its files. No member has a dot."""
        return f"encoder.{hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()[:12]}"


class EncoderNetwork(Protocol):
    """An encoder's layers, in whichever library runs them."""

    batch_tokens: int  # The most tokens to give it at once.
    threads: int  # How many batches it can work on at the same time.

    def states(self, ids: np.ndarray) -> np.ndarray:
        """The last layer's states, (windows, tokens, width), for token ids without padding."""


OpenNetwork = Callable[[Mapping[str, bytes]], EncoderNetwork]  # Loads one from its files.


def open_tokenizer(content: Json) -> Any:
    """The tokeniser that a tokenizer.json describes, set not to pad."""
    if not find_spec("tokenizers"):
        raise InputError("This model holds a pretrained encoder. Run `pip install tokenizers`.")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(content | {"padding": None}))
    # From version 1 of the library on, only a compiled tokeniser encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class SentenceEncoder:
    """Encodes texts. It never changes, so threads may share it.

    A batch holds only windows of one length. Nothing is padded, so no time is spent on padding, and
    a text's encoding does not depend on the others.
    """

    def __init__(self, files: Mapping[str, bytes], open_network: OpenNetwork) -> None:
        self.files = files
        self.open_network = open_network
        self.description: EncoderDescription = json.loads(files[DESCRIPTION_FILE])
        self.tokenizer = open_tokenizer(json.loads(files[TOKENIZER_FILE]) | {"truncation": None})

        # Each window is framed as a whole text would be: [CLS], the prefix, the text, [SEP].
        framed = self.tokenizer.encode("a").ids
        bare = self.token_ids("a")
        start = framed.index(bare[0])
        self.opening = framed[:start] + self.token_ids(self.description["prefix"].strip())
        self.closing = framed[start + len(bare) :]

    @cached_property
    def network(self) -> EncoderNetwork:
        """The layers. They load on first use, so cached encodings need none."""
        return self.open_network(self.files)

    def token_ids(self, text: str) -> list[int]:
        """A text's tokens alone. `encode_batch` would start threads that a fork would lack."""
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def windows(self, text: str) -> list[list[int]]:
        """The text's token ids, in as few framed windows of equal length as the encoder allows."""
        ids = self.token_ids(text)
        room = self.description["window"] - len(self.opening) - len(self.closing)
        count = max(1, math.ceil(len(ids) / room))
        cuts = [len(ids) * part // count for part in range(count + 1)]
        framed = [self.opening + ids[start:end] + self.closing for start, end in pairwise(cuts)]
        return [window or [0] for window in framed]  # Some tokenisers frame nothing.

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Each text's encoding, (texts, width) float32: the mean of its windows', at length 1."""
        by_length = defaultdict(list)
        for row, text in enumerate(texts):
            for window in self.windows(text):
                by_length[len(window)].append((row, window))
        batches = []
        for length, windows in by_length.items():
            size = max(1, self.network.batch_tokens // length)
            batches += [windows[start : start + size] for start in range(0, len(windows), size)]

        def pooled(batch: list[tuple[int, list[int]]]) -> np.ndarray:
            states = self.network.states(np.array([window for _, window in batch], np.int64))
            return np.array(POOLINGS[self.description["pooling"]](states))

        threads = min(self.network.threads, len(batches))
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                vectors = np.concatenate(list(pool.map(pooled, batches)))
        else:
            vectors = np.concatenate(list(map(pooled, batches)))
        sums = np.zeros((len(texts), vectors.shape[1]), np.float32)
        np.add.at(sums, [row for batch in batches for row, _ in batch], vectors)
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)

    @cached_property
    def word_vectors(self) -> "EncodedWords":
        """This encoder as a set of word vectors."""
        vocabulary = sorted(filter(str.isalpha, self.plain_tokens()))
        step = len(vocabulary) // REFERENCE_WORDS + 1
        reference = self.encode(vocabulary[::step] or ["a", "b"])
        centre = reference.mean(axis=0)
        return EncodedWords(self, centre, WORD_VECTOR_DEVIATION / (reference - centre).std())

    def plain_tokens(self) -> set[str]:
        """The tokeniser's vocabulary, without the marks by which some show a word's start."""
        return {token.lstrip("▁Ġ") for token in self.tokenizer.get_vocab()}


class EncodedWords(NamedTuple):
    """Word vectors for any word, each encoded alone. No text moves `centre` or `scale`."""

    encoder: SentenceEncoder
    centre: np.ndarray
    scale: float
    path: Path = Path("encoder")  # How a message names this set.

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of the distinct `tokens`, all of which are known."""
        matrix = (self.encoder.encode(tokens) - self.centre) * np.float32(self.scale)
        # No word is unknown, but merging several sets measures each one's spread by its UNK.
        unk = np.resize(np.array([1, -1], np.float32) * WORD_VECTOR_DEVIATION, len(self.centre))
        return FoundVectors(np.arange(len(tokens)), matrix, unk)

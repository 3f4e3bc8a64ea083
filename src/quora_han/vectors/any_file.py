"""Vector files as people have them: compressed, binary, or saved again by an editor."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from quora_han.base.logs import progress_bar
from quora_han.base.streams import (
    UNPACKERS,
    open_input_bytes,
    read_faults_named,
    source_label,
    zip_members,
)
from quora_han.vectors.files import FoundVectors, VectorFile
from quora_han.vectors.text_format import VectorBlock, VectorSelection, text_vector_blocks
from quora_han.vectors.unknown import UNK_SAMPLE_VECTORS, UnknownVector
from quora_han.vectors.word2vec import binary_vector_blocks

VECTOR_CHUNK_BYTES = 1 << 21
VECTOR_CHUNKS_AHEAD = 4
AS_TEXT = "Write each word and its numbers on a line of a .txt file"
# Known by their first bytes, and never opened: a pickle can run code.
OTHER_CONTAINERS = {
    rb"\x80[\x02-\x05]|c(copy_reg|gensim[.\w]+)\n|\(dp\d\n": (
        "a pickle, such as a gensim model, and is not opened because it could run code. If you "
        "trust it, load it yourself and export it with gensim's save_word2vec_format"
    ),
    rb"\xba\x16\x4f\x2f": "a fastText model. Pass the .vec file that comes with it",
    rb"\x93NUMPY": f"a numpy array, which has no words. {AS_TEXT}",
    rb"\x89HDF|SQLite format 3|PAR1\x15|(?s:.{2})\0{6}\{\"": f"a database or tensors. {AS_TEXT}",
    rb"\{\s*\"": f"JSON. {AS_TEXT}",
}


class AnyVectorFile(VectorFile):
    @staticmethod
    def members_of(path: Path) -> list[str]:
        return list(zip_members(path))

    def fingerprint(self) -> dict[str, int]:
        """Figures that change when the content does, found without reading it."""
        if self.member and (entry := zip_members(self.path).get(self.member)):
            return {"bytes": entry.file_size, "crc32": entry.CRC}
        with read_faults_named(str(self.path)):
            status = self.path.stat()
        return {
            "bytes": status.st_size,
            "modified_ns": status.st_mtime_ns,
            "changed_ns": status.st_ctime_ns,  # Copying tools restore the other time.
        }

    def chunks(self) -> Generator[bytes, None, None]:
        """The bytes, read ahead in a thread so that inflating overlaps parsing."""
        total = None if self.path.suffix.lower() in UNPACKERS else self.fingerprint()["bytes"]
        with (
            open_input_bytes(self.path, self.member, OTHER_CONTAINERS) as stream,
            ThreadPoolExecutor(1) as reader,
            progress_bar(f"{self.name} vectors", total, unit="B", unit_scale=True) as bar,
        ):
            ahead = deque(
                reader.submit(stream.read, VECTOR_CHUNK_BYTES) for _ in range(VECTOR_CHUNKS_AHEAD)
            )
            while chunk := ahead.popleft().result():
                ahead.append(reader.submit(stream.read, VECTOR_CHUNK_BYTES))
                bar.update(len(chunk))
                yield chunk

    def blocks(self, selection: VectorSelection | None = None) -> Iterator[VectorBlock]:
        """Every vector in file order, repeats included; or at least those selected."""
        binary = self.file_name.suffix.lower() == ".bin"
        parse = binary_vector_blocks if binary else text_vector_blocks
        with closing(self.chunks()) as chunks:
            yield from parse(chunks, source_label(self.path, self.member), selection)

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        pending = {token: place for place, token in enumerate(tokens)}
        unknown, places, parts = UnknownVector(), [], []
        for block in self.blocks(VectorSelection(UNK_SAMPLE_VECTORS, tokens)):
            unknown.observe(block.vectors)
            found = np.array([pending.pop(token, -1) for token in block.tokens])
            places.append(found[found >= 0])
            parts.append(block.vectors[found >= 0])
        matrix = np.concatenate(parts)
        rows = np.full(len(tokens), -1, np.int32)
        rows[np.concatenate(places)] = np.arange(len(matrix))
        return FoundVectors(rows, matrix, unknown.draw())

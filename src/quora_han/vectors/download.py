"""GloVe 840B from its authors' repository at Hugging Face, which needs no account."""

import os
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from quora_han.base.errors import InputError, RunError
from quora_han.base.locks import folder_lock
from quora_han.base.logs import log, progress_bar
from quora_han.vectors.building import check_store_target, write_store
from quora_han.vectors.given import locate_vector_file
from quora_han.vectors.store import VectorStore

GLOVE_ZIP = Path(".cache/downloads/glove.840B.300d.zip")
SILENCE_SECONDS, BLOCK_BYTES = 60, 2**16


def build_glove_store(out: Path, member: str | None) -> VectorStore:
    hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    with folder_lock(out), folder_lock(GLOVE_ZIP.parent):
        check_store_target(out)
        if not GLOVE_ZIP.exists():
            download(f"{hub}/stanfordnlp/glove/resolve/main/{GLOVE_ZIP.name}", GLOVE_ZIP)
        try:  # The zip's own checksum shows whether the pieces fit together.
            return write_store(locate_vector_file(GLOVE_ZIP, member), out)
        except InputError as error:
            if member:
                raise
            GLOVE_ZIP.unlink()
            raise RunError(
                f"The download was damaged, and is removed. Run the command again.\n{error}"
            ) from None


def download(url: str, target: Path) -> None:
    partial = target.with_name(f"{target.name}.part")
    try:
        fetch_the_rest(url, partial)
    except (OSError, HTTPException) as error:
        if not (isinstance(error, HTTPError) and error.code == 416):  # 416: nothing is missing.
            raise RunError(
                f"{url}: {error}. Run the command again, and it goes on where it stopped. Or "
                "fetch the file another way, and name it: quora-han embed FILE --out DIR"
            ) from None
    partial.replace(target)


def fetch_the_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    log.info("downloading %s%s", url, f", from byte {have:,}" * bool(have))
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(request, timeout=SILENCE_SECONDS) as reply:
        have *= reply.status == 206  # Otherwise the server starts from the beginning.
        total = have + reply.length if reply.length else None
        bar = progress_bar("download", total, initial=have, unit="B", unit_scale=True)
        with partial.open("ab" if have else "wb") as file, bar:
            while block := reply.read1(BLOCK_BYTES):
                bar.update(file.write(block))
        if reply.length:
            raise ConnectionError(f"the transfer broke off {reply.length:,} bytes early")

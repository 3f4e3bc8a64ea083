"""The user's cache, which holds vector stores, downloads and encodings. It is safe to delete."""

import os
import sys
from pathlib import Path

LOCAL_CACHE = Path(".cache")  # Earlier releases kept one in each working folder.


def user_cache() -> Path:
    """$QUORA_HAN_CACHE, or else the platform's usual place, or `.cache` if that is read-only."""
    if named := os.environ.get("QUORA_HAN_CACHE"):
        return Path(named).expanduser().absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    # Unlike Path's own method, this does not fail for a user who has no home folder.
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)  # noqa: PTH111
    folder = Path(caches, "quora-han").absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.access(place, os.F_OK))
    is_usable = not caches.startswith("~") and nearest.is_dir() and os.access(nearest, os.W_OK)
    return folder if is_usable else LOCAL_CACHE.absolute()


def cached_path(name: str) -> Path:
    """Where the entry `name` belongs: in the user's cache, unless this folder's own has it."""
    local = LOCAL_CACHE / name
    return local if local.exists() else user_cache() / name

"""Training as a notebook shows it, where stderr looks like an error and cannot be redrawn."""

import io
import logging
from contextlib import AbstractContextManager
from html import escape
from typing import Any

from tqdm import tqdm

from quora_han.base.invocation import in_notebook
from quora_han.base.logs import LISTENERS, log_line, log_only_to, tell_user


def tell_reader(record: logging.LogRecord) -> None:
    if (theirs := logging.getLogger("quora_han")).handlers or record.levelno >= logging.WARNING:
        tell_user(record)
    elif record.levelno >= theirs.level:
        print(log_line(record))


def log_suited_to_notebook() -> AbstractContextManager[None]:
    own = tell_reader if in_notebook() else tell_user
    return log_only_to(
        *(own if listener is tell_user else listener for listener in LISTENERS.get())
    )


class NotebookBar(tqdm):
    """Plain HTML, so it needs no widget extension."""

    def __init__(self, **options: Any) -> None:
        from IPython.display import display

        self.place = display({"text/plain": ""}, raw=True, display_id=True)
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        text = str(self)
        html = f'<progress value="{self.n:.3f}" style="width: 40%"></progress> {escape(text)}'
        self.place.update({"text/html": html, "text/plain": text}, raw=True)
        return True

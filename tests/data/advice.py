import re
from dataclasses import replace

from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import InputTables
from quora_han.tasks.binary import Binary


def read_as_advised(source):
    """The training rows, after passing each message's first `--set`s, and those settings."""
    advice = {}
    while True:
        try:
            tables = InputTables(source, replace(RunSettings(), **advice))
            return tables.labelled(tables.train, Binary())[0], advice
        except InputError as error:
            if not (flags := re.search(r"(--set \w+=[\w-]+ ?)+", str(error))):
                raise
            pairs = re.findall(r"(\w+)=([\w-]+)", flags[0])
            new = {key: {"false": False}.get(value, value) for key, value in pairs}
            assert not new.items() <= advice.items(), f"advised again: {error}"
            advice |= new

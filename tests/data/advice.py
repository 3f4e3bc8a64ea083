"""Reads a table as a user would who does what each error message says."""

import re
from dataclasses import replace

from quora_han.core.errors import InputError
from quora_han.core.settings import RunSettings
from quora_han.data.inputs import InputTables
from quora_han.tasks.binary import Binary


def read_as_advised(source):
    """Try again with each error's first `--set` options. Returns the rows, and those settings."""
    advice = {}
    while True:
        try:
            tables = InputTables(source, replace(RunSettings(), **advice))
            return tables.labelled(tables.train, Binary())[0], advice
        except InputError as error:
            flags = re.search(r"(--set \w+=[\w-]+ ?)+", str(error))
            if not flags:
                raise
            pairs = re.findall(r"(\w+)=([\w-]+)", flags[0])
            new = {key: False if value == "false" else value for key, value in pairs}
            assert not new.items() <= advice.items(), f"advised again: {error}"
            advice |= new

"""What every command does before its own work."""

from collections import Counter
from functools import partial
from typing import Any

import click

from quora_han.base.invocation import COMMAND


class Command(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Click keeps the last of a repeated option, which would leave a file unused in silence."""
        context.meta["command"] = ["quora-han", str(self.name), *args]
        given = self.make_parser(context).parse_args(list(args))[2]
        for option, times in Counter(given).items():
            if times > 1 and isinstance(option.type, click.Path) and not option.multiple:
                message = f"{option.opts[0]} takes one path, and was given {times}. Keep one."
                raise click.UsageError(message, context)
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        token = COMMAND.set(context.meta["command"])
        try:
            return super().invoke(context)
        finally:
            COMMAND.reset(token)


command = partial(click.command, cls=Command)

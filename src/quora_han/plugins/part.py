"""One thing that a plug-in added."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from quora_han.settings.settings import MemberSettings


@dataclass(frozen=True)
class AddedPart:
    """A plug-in's function, with a value for each setting that it takes."""

    function: Callable[..., Any]
    values: tuple[tuple[str, Any], ...]

    def __call__(self, *arguments: object) -> Any:
        return self.function(*arguments, **dict(self.values))

    def of(self, member: MemberSettings) -> "AddedPart":
        """With this member's values."""
        own = member.flat()
        return replace(self, values=tuple((key, own.get(key, usual)) for key, usual in self.values))

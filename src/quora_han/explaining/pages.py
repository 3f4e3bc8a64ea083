"""HTML from templates. Every value is escaped, so a question stays text."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from quora_han.base.logs import printable

TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("quora_han.explaining"), PackageLoader("quora_han.report")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["thousands"] = "{:,}".format
TEMPLATES.filters["percent"] = "{:.1%}".format
TEMPLATES.filters["fixed"] = lambda value, places=3: f"{value:.{places}f}"
TEMPLATES.filters["signed"] = "{:+z.3f}".format


def render(template: str, **values: Any) -> str:
    return printable(TEMPLATES.get_template(template).render(values).replace("\r\n", "\n"))

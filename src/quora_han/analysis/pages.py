"""HTML from templates. Every value is escaped, so a question stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from quora_han.base.logs import printable

TEMPLATES = Environment(
    loader=PackageLoader("quora_han.analysis"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["thousands"] = "{:,}".format
TEMPLATES.filters["percent"] = "{:.1%}".format
TEMPLATES.filters["fixed"] = lambda value, places=3: f"{value:.{places}f}"
TEMPLATES.filters["signed"] = "{:+z.3f}".format


def render(template: str, **values: object) -> str:
    return printable(TEMPLATES.get_template(template).render(values).replace("\r\n", "\n"))

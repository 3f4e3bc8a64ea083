"""HTML from the files in templates/."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from quora_han.core.logs import printable

# Every value is escaped, so a user's text stays text.
TEMPLATES = Environment(
    loader=PackageLoader("quora_han.analysis"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    thousands="{:,}".format,
    percent="{:.1%}".format,
    fixed=lambda value, places=3: "undefined" if value is None else f"{value:.{places}f}",
    signed="{:+z.3f}".format,
)


def render(template: str, **values: object) -> str:
    """Fill in one of the files in templates/."""
    return printable(TEMPLATES.get_template(template).render(values).replace("\r\n", "\n"))

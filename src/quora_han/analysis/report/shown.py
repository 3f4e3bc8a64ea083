"""The report's path, which a notebook shows as the page itself."""

from html import escape
from pathlib import PosixPath


class PagePath(PosixPath):
    def _repr_html_(self) -> str | None:
        if self.suffix != ".html" or not self.is_file():
            return None
        # Without the base, the page's own links would lead to the notebook's address.
        page = self.read_text("utf-8").replace("<title>", '<base href="about:srcdoc"><title>', 1)
        frame = 'sandbox title="The report" style="border: 0; height: 40rem; width: 100%"'
        return f'<iframe {frame} srcdoc="{escape(page)}"></iframe><p>{escape(str(self))}</p>'

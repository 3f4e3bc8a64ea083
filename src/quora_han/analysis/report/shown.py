"""The report's path, which a notebook shows as the page itself."""

from pathlib import PosixPath

from quora_han.analysis.pages import render


class PagePath(PosixPath):
    def _repr_html_(self) -> str | None:
        if self.suffix != ".html" or not self.is_file():
            return None
        # Without the base, the page's own links would lead to the notebook's address.
        page = self.read_text("utf-8").replace("<title>", '<base href="about:srcdoc"><title>', 1)
        return render("report_frame.html", page=page, path=str(self))

"""Tables for a terminal and for a notebook."""

import html
from collections.abc import Sequence


class Tabular:
    """A result that prints as a heading, a table and some remarks."""

    def heading(self) -> str:
        raise NotImplementedError

    def rows(self) -> Sequence[Sequence[str]]:
        """Return the header, and then the rows."""
        raise NotImplementedError

    def remarks(self) -> Sequence[str]:
        return ()

    def __str__(self) -> str:
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.heading(), *lines, *self.remarks()])

    def _repr_html_(self) -> str:
        body = "".join(
            "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row) + "</tr>"
            for number, row in enumerate(self.rows())
            for tag in ["td" if number else "th"]
        )
        remarks = "".join(f"<div>{html.escape(line)}</div>" for line in self.remarks())
        return f"<b>{html.escape(self.heading())}</b><table>{body}</table>{remarks}"

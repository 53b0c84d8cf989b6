"""The base class of results that display in a terminal and in a notebook."""

from bothways.report.document import Part, render_text
lazy from bothways.report.html import render_fragment


class Displayable:
    """Render the parts of a document as text for `repr`, and as HTML for Jupyter."""

    def _build_parts(self) -> list[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return render_text(self._build_parts())

    def _repr_html_(self) -> str:
        return render_fragment(self._build_parts())

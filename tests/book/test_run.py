"""Which pages `make notebooks` and `make record` execute."""

from pathlib import Path

from book._tools.run import is_notebook

BOOK = Path(__file__).parents[2] / "book"


def test_only_pages_with_cells_are_run():
    pages = [*BOOK.glob("*.md"), *BOOK.glob("*/*.md")]
    with_cells = [page for page in pages if "```{code-cell}" in page.read_text()]
    assert list(filter(is_notebook, pages)) == with_cells
    assert BOOK / "tour.md" in with_cells and BOOK / "reference/api.md" not in with_cells

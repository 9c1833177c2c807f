"""Makes the relative links that work on a git forge work in the site too.

A link to a file or folder of the repository that is not a page, such as an example, leads to a
page that shows that file or lists that folder.
"""

import html
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

_ROOT = Path(__file__).resolve().parents[2]
_DOCS = _ROOT / "docs"
# These files lie outside docs/, and a page of the site includes each.
_INCLUDED_BY = {
    _ROOT / "README.md": _DOCS / "index.md",
    _ROOT / "CONTRIBUTING.md": _DOCS / "contributing.md",
}
_LEXERS = {".cpp": "cpp", ".hpp": "cpp", ".cu": "cuda", ".cuh": "cuda", ".py": "python"}
_LINK = re.compile(r"\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)")

_linked_sources: set[Path] = set()


def _page_showing(source: Path) -> str:
    return f"source/{source.relative_to(_ROOT)}"


def _rewrite_links(text: str, written_in: Path, docname: str) -> str:
    page_folder = (_DOCS / docname).parent

    def rewrite(link: re.Match[str]) -> str:
        target = (written_in.parent / link["path"]).resolve()
        if not target.exists():
            return link[0]  # MyST reports the broken link.
        target = _INCLUDED_BY.get(target, target)
        if target.is_relative_to(_DOCS) and target.suffix in {".md", ".png", ".svg"}:
            return f"]({os.path.relpath(target, page_folder)}{link['anchor'] or ''})"
        _linked_sources.add(target)
        address = os.path.relpath(_DOCS / _page_showing(target), page_folder)
        return f"]({address}.html){{.external}}"

    return _LINK.sub(rewrite, text)


def _on_source_read(app: Sphinx, docname: str, text: list[str]) -> None:
    text[0] = _rewrite_links(text[0], Path(app.env.doc2path(docname)), docname)


def _on_include_read(app: Sphinx, path: Path, docname: str, text: list[str]) -> None:
    text[0] = _rewrite_links(text[0], _DOCS / path, docname)


def _source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, Any], str]]:
    waiting = sorted(_linked_sources)
    while waiting:
        source = waiting.pop()
        if source.is_dir():
            members = sorted(each for each in source.iterdir() if each.name != "__pycache__")
            waiting += members
            items = (
                f'<li><a href="{source.name}/{m.name}.html">{m.name}</a></li>' for m in members
            )
            body = f"<ul>{''.join(items)}</ul>"
        else:
            lexer = _LEXERS.get(source.suffix, "text")
            body = app.builder.highlighter.highlight_block(source.read_text(), lexer, force=True)
        title = html.escape(str(source.relative_to(_ROOT)))
        yield (
            _page_showing(source),
            {"title": title, "body": f"<h1>{title}</h1>{body}"},
            "page.html",
        )


def setup(app: Sphinx) -> None:
    """Sphinx calls this to load the extension."""
    app.connect("source-read", _on_source_read)
    app.connect("include-read", _on_include_read)
    app.connect("html-collect-pages", _source_pages)

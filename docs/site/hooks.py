"""MkDocs hooks that let the same Markdown work in the repository and on the site.

The README becomes the home page, and each source file that a page links to becomes a page too.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
MERMAID = ROOT / "build/mermaid.min.js"  # `make docs` puts it there.
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+")
LANGUAGES = {".py": "python", ".c": "c", ".h": "cpp", ".cc": "cpp", ".sh": "bash"}


def origin_of(uri: str) -> Path:
    return ROOT / "README.md" if uri == "index.md" else DOCS / uri


def uri_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return "index.md" if path == ROOT / "README.md" else f"source/{path.relative_to(ROOT)}.md"


def source_page(path: Path) -> str:
    code = f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````"
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT)}`\n\n{code}\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", content=origin_of("index.md").read_text()))
    files.append(File.generated(config, "site/mermaid.min.js", abs_src_path=str(MERMAID)))
    for page in files.documentation_pages():
        for target in LINK.findall(page.content_string):
            path = (origin_of(page.src_uri).parent / target).resolve()
            if path.is_file() and uri_of(path) not in files.src_uris:
                files.append(File.generated(config, uri_of(path), content=source_page(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown

    def from_here(target: str) -> str:
        return os.path.relpath(DOCS / target, (DOCS / uri).parent)

    def relink(link: re.Match[str]) -> str:
        return from_here(uri_of((origin_of(uri).parent / link[0]).resolve()))

    if '<div class="grid"' in markdown:
        page.meta["hide"] = ["toc"]  # Two columns of code need the room.
    markdown = LINK.sub(relink, markdown)
    if "```mermaid" in markdown:  # The theme would otherwise fetch it from another host.
        markdown += f'\n<script src="{from_here("site/mermaid.min.js")}"></script>\n'
    return markdown

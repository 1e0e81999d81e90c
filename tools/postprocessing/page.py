"""A page that needs no other file and runs no script. Any `str` is escaped; only `Markup` is not."""

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from postprocessing.figures import Panel, render
from postprocessing.files import replace_file


class Markup(str):
    pass


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(part) for part in parts))


def tag(name: str, /, *content: str, **attributes: str) -> Markup:
    """`class_` stands for class."""
    listed = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>" + ("" if name == "img" else f"{joined(content)}</{name}>"))


def coloured(name: str, colour: str) -> Markup:
    return tag("span", tag("i", style=f"background:{colour}"), name, class_="run")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "numbers") -> Markup:
    """A row whose cells are all empty, but for the first, is left out."""
    head = tag("tr", *(tag("th", cell) for cell in heading))
    body = [
        tag("tr", tag("th", row[0]), *(tag("td", cell) for cell in row[1:])) for row in rows if any(row[1:])
    ]
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body), class_=kind), class_="card")


def figure(panel: Panel) -> Markup:
    source = "data:image/svg+xml;base64," + base64.b64encode(render(panel, "svg")).decode()
    caption = tag("figcaption", tag("b", panel.title), " ", panel.caption)
    return tag("figure", caption, tag("img", src=source, alt=panel.title), class_="card")


def grid(*cards: str) -> Markup:
    return tag("div", *cards, class_="grid")


def section(title: str, *content: str) -> Markup:
    return tag("section", tag("h2", title), *content)


def write_page(path: Path, title: str, legend: Sequence[Markup], *content: str) -> None:
    """The legend stays in view."""
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
    )
    document = tag(
        "html",
        tag("head", head, tag("title", title), tag("style", Markup(style))),
        tag("body", tag("header", tag("h1", title), *legend), tag("main", *content)),
        lang="en",
    )
    replace_file(path, f"<!DOCTYPE html>\n{document}\n".encode(errors="replace"))

"""The report's HTML. Every string that goes in is escaped, unless it is already `Html`."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Sequence

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 72rem; margin: 0 auto;
       padding: 1rem 1rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem; line-height: 1.2; margin-bottom: .3rem }
h2 { font-size: 1.25rem; margin: 2.2rem 0 .3rem; padding-top: .8rem; border-top: 1px solid #dde2ea }
p { max-width: 50rem; margin: .4rem 0; color: #434c5e }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 21rem), 1fr)); gap: 1rem 1.5rem;
         margin-top: .8rem }
.defeat { max-width: none; margin: .8rem 0; padding: .6rem 1rem; border-left: 4px solid #c62828; background: #fdecea;
          color: #1c2330; font-weight: 600 }
figure { margin: 0 } img { width: 100%; display: block }
figcaption { font-size: .9rem; font-weight: 600 }
.scroll { overflow-x: auto; margin: .6rem 0 }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #edf0f5 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figure table { width: 100% } figure td:first-child { white-space: normal; width: 40% }
.bar { display: block; height: .7rem; background: #2a6fdb; min-width: 1px }
td:has(.bar) { min-width: 6rem; width: 45% } summary { cursor: pointer; margin-top: .8rem }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Text that is already markup."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(v)}"' for key, v in attributes.items())
    content = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{listed}>" if name in ("img", "meta") else f"<{name}{listed}>{content}</{name}>\n")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = [tag("tr", *[tag("th", header) for header in headers])] if headers else []
    body = [tag("tr", *[tag("td", cell) for cell in row]) for row in rows]
    return tag("div", tag("table", *head, *body), class_="scroll")


def bar(share: float) -> Html:
    return tag("span", class_="bar", style=f"width: {share:.1%}")


def image(svg: bytes, description: str) -> Html:
    return tag("img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", alt=description)


def card(caption: str, content: Html | bytes) -> Html:
    return tag("figure", tag("figcaption", caption), image(content, caption) if isinstance(content, bytes) else content)


def cards(members: Iterable[Html]) -> Html:
    return tag("div", *members, class_="cards")


def document(title: str, *body: Html) -> str:
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Html(_STYLE)),
    )
    return "<!DOCTYPE html>\n" + tag("html", tag("head", *head), tag("body", tag("h1", title), *body), lang="en")

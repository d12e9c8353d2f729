"""Copy into an export only the C helpers that it uses. Its files then need no others."""

from __future__ import annotations

import re
from importlib import resources

_NAMES = re.compile(r"\b(?:mq|MQ)_\w+")
_DEFINED = re.compile(
    r"^(?:#define (MQ_\w+)|(?:MQ_INLINE|static) [\w *]+?(mq_\w+)\(|(?:}|typedef [^;{]*) (mq_\w+);)", re.MULTILINE
)


def helpers_for(code: str, *libraries: str) -> str:
    """The paragraphs of these headers that define what `code` names, and what those name in turn."""
    headers = [resources.files("minqat.export.c").joinpath(name).read_text("ascii") for name in libraries]
    needed, kept = set(_NAMES.findall(code)), list[str]()
    for paragraph in reversed("\n".join(headers).strip().split("\n\n")):
        if needed.intersection(name for names in _DEFINED.findall(paragraph) for name in names):
            kept.append(paragraph)
            needed.update(_NAMES.findall(paragraph))
    return "".join(f"{paragraph}\n\n" for paragraph in reversed(kept))

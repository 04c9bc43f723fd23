"""Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable, Sequence


def escaped(text: str) -> str:
    """Only what Markdown would act on: an underscore inside a word, or a bracket that makes no link, is plain text."""
    return re.sub(r"[\\`*<>|~$]|(?<![^\W_])_|\](?=\()|&(?=#?\w+;)", r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    first, *others = (f"| {' | '.join(map(escaped, row))} |" for row in (header, *rows))
    return [first, "|---" * len(header) + "|", *others]

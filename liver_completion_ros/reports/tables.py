"""Tables for a terminal or Markdown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """Rows whose keys are the headings. A row may lack some, and NaN counts as lacking."""

    title: str
    rows: list[dict[str, Any]]
    note: str = ""

    def as_data(self) -> dict[str, Any]:
        rows = [{key: value for key, value in row.items() if _is_known(value)} for row in self.rows]
        return {"title": self.title, "rows": rows, "note": self.note}

    def as_text(self) -> str:
        header = list(dict.fromkeys(key for row in self.rows for key in row))
        table = markdown_table(header, [[_plain(row.get(key)) for key in header] for row in self.rows])
        return "\n\n".join(filter(None, [f"## {self.title}", table if self.rows else "", self.note]))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def cell(value: float | None, spec: str = ".1f") -> str:
    return format(value, spec) if _is_known(value) else "-"


def _plain(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return cell(value, (".3g" if abs(value) < 999 else ".0f") if isinstance(value, float) else "")


def _is_known(value: Any) -> bool:
    return value is not None and (not isinstance(value, float) or math.isfinite(value))

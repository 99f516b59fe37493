"""From a report to its page."""

from __future__ import annotations

import os

from loadstone._inspecting.pages.target import page_path, write
from loadstone._reports import Report


def save_html(report: Report, target: str | os.PathLike[str], *, title: str = "") -> None:
    write(page_path(target), f'<!doctype html><meta charset="utf-8">{report._repr_html_()}')

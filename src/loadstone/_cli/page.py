"""The --html option."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

from loadstone._cli.options import PATH

html_option = click.option(
    "--html",
    type=PATH,
    metavar="FILE",
    help="Also write the result as one page, which needs no network.",
)


def page_writer(target: str | None, inputs: Sequence[str]) -> Callable[[Any], None]:
    """What writes a report's page, if one is wanted. A bad target is refused before any work."""
    if target is None:
        return lambda report: None
    from loadstone._inspecting.pages.saving import save_html
    from loadstone._inspecting.pages.target import page_path
    from loadstone._storage.locate import label_of

    path = page_path(target, inputs)
    title = " → ".join(map(label_of, inputs))
    return lambda report: save_html(report, path, title=title)

"""From a report to its page."""

from __future__ import annotations

import base64
import hashlib
import os
from importlib import resources

import jinja2

from loadstone._inspecting.pages.contents import AnyReport, contents_of
from loadstone._inspecting.pages.target import page_path
from loadstone._storage.sinks.local import write_file
from loadstone._text import printable


def save_html(report: AnyReport, target: str | os.PathLike[str], *, title: str = "") -> None:
    template, style, script = (
        (resources.files(__package__) / f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.from_string(template).render(
        title=printable(title),
        contents=contents_of(report),
        style=style,
        script=script,
        # The page's policy lets this one script run, and nothing be fetched.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_file(page_path(target), page.encode())

"""loadstone fetch"""

from __future__ import annotations

import os

import click

import loadstone
from loadstone._cli.options import json_option
from loadstone._cli.output import print_json, say
from loadstone._storage.locate import label_of


@click.command("fetch")
@click.argument("url")
@click.option("--sha256", metavar="HEX", help="Refuse a file that has another SHA-256.")
@click.option("--refresh", is_flag=True, help="Download again, even if it is in the cache.")
@json_option
def command(url: str, sha256: str | None, refresh: bool, as_json: bool) -> None:
    """Download a checkpoint into the cache, and print its path.

    A download that was broken off carries on where it stopped. LOADSTONE_CACHE moves the cache.
    """
    path = os.fspath(loadstone.fetch(url, sha256=sha256, refresh=refresh, progress=True))
    if as_json:
        print_json({"url": label_of(url), "path": path})
    else:
        say(path)

"""The folder of a training run, which stands for its latest step."""

from __future__ import annotations

from loadstone._filesets.listing import Listing


def latest_step(listing: Listing) -> Listing | None:
    """The folder of the latest finished step, or None if this is not a run's folder."""
    return None

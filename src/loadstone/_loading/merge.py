"""Merging models."""

from __future__ import annotations

from dataclasses import replace

from loadstone._collector import no_collections
from loadstone._limits import DEFAULT_LIMITS, Limits
from loadstone._models.checkpoint import Checkpoint
from loadstone._transforms.merging.config import ConfigLike, read_config
from loadstone._transforms.merging.merger import merge_models


def merge(
    config: ConfigLike, *, seed: int | None = None, limits: Limits | None = None
) -> Checkpoint:
    """Merge models lazily, as a mergekit configuration describes.

    Args:
        config: The path of a mergekit YAML file, or its contents as a mapping. In a mapping, a
            model can be anything that `open` takes.
        seed: For the methods that draw at random, in the place of the configuration's. Without
            either it is 0, so that a merge always gives the same bytes.
        limits: What each file may ask for.

    Returns:
        The merged model, with its config and tokenizer. No weight is merged until it is saved or
        loaded. Closing it closes the models that were opened for it.

    Raises:
        LoadstoneError: The configuration has a key, a method or a value that is not supported.
        MismatchError: The models differ in names, shapes or vocabularies.

    Example:
        >>> loadstone.convert(loadstone.merge("ties.yml"), "merged/")
    """
    limits = limits or DEFAULT_LIMITS
    parsed = read_config(config, limits)
    with no_collections():
        return Checkpoint(
            merge_models(parsed if seed is None else replace(parsed, seed=seed), limits)
        )

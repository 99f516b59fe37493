"""loadstone merge"""

from __future__ import annotations

import re
from typing import Any

import click

import loadstone
from loadstone._cli.convert import convert_options, run_conversion
from loadstone._cli.options import PATH, completing
from loadstone._errors import UsageError
from loadstone._formats.reading import WEIGHTS_SUFFIX
from loadstone._text import counted
from loadstone._transforms.merging.methods import METHODS


@click.command("merge")
@click.argument(
    "sources", type=PATH, nargs=-1, required=True, metavar="CONFIG.yml | MODEL MODEL..."
)
@click.argument("target", type=PATH)
@click.option(
    "--method",
    metavar="METHOD",
    shell_complete=completing(*METHODS),
    help=f"{', '.join(METHODS)}. By default linear.",
)
@click.option("--weights", metavar="W,W...", help="One for each model. By default they are equal.")
@click.option(
    "--base", type=PATH, metavar="MODEL", help="The model that the others were tuned from."
)
@click.option("--density", metavar="SHARE", help="For TIES and DARE: how much of each to keep.")
@click.option("--seed", "--random-seed", type=int, help="For DARE. By default 0.")
@convert_options
def command(
    sources: tuple[str, ...],
    target: str,
    method: str | None,
    weights: str | None,
    base: str | None,
    density: str | None,
    seed: int | None,
    **flags: Any,
) -> None:
    """Merge models as a mergekit file describes, or average those that are named.

    The result is written as by `convert`, whose flags apply to it.
    """
    config: str | dict[str, Any] = sources[0]
    if len(sources) > 1 or base is not None:
        config = _config(
            list(sources), (method or "linear").strip().lower(), weights, base, density
        )
    elif WEIGHTS_SUFFIX.search(sources[0]):
        raise UsageError("a merge takes two models or more, and then the target. Name them all.")
    elif method or weights or density:
        raise UsageError("a YAML file gives the method and the weights. Leave out those flags.")
    run_conversion(
        lambda limits: loadstone.merge(config, seed=seed, limits=limits), target, **flags
    )


def _config(
    models: list[str], method: str, given: str | None, base: str | None, density: str | None
) -> dict[str, Any]:
    if any(model.lower().endswith((".yml", ".yaml")) for model in models):
        raise UsageError("a YAML file names the models itself. Give only the file and the target.")
    if method == "slerp" and base is not None and base not in models:
        models.insert(0, base)
    elif method == "linear" and base is not None and base not in models:
        raise UsageError(
            "an average has no use for --base. List it as a model, or pick a --method."
        )
    weights = [1.0] * len(models) if given is None else _weights(given, len(models))
    shared: dict[str, Any] = {} if density is None else {"density": density}
    entries: list[dict[str, Any]] = [{"model": model} for model in models]
    if method == "slerp":
        base = models[0] if base is None else base
        if not sum(weights):
            raise UsageError("the weights add up to 0, so they name no point between the models.")
        shared["t"] = 1 - weights[models.index(base)] / sum(weights)
    elif given is not None or (method in METHODS and "weight" in METHODS[method].parameters):
        for entry, weight in zip(entries, weights, strict=True):
            entry["parameters"] = {"weight": weight}
    if base is None and method in METHODS and METHODS[method].needs_base:
        raise UsageError(f"{method} needs the model that the others were tuned from. Pass --base.")
    return {"merge_method": method, "models": entries, "base_model": base, "parameters": shared}


def _weights(text: str, count: int) -> list[float]:
    try:
        weights = [float(part) for part in re.split(r"\s*[,;\s]\s*", text.strip())]
    except ValueError:
        raise UsageError(f"--weights takes numbers such as 0.3,0.7, not {text!r}.") from None
    if len(weights) != count:
        raise UsageError(
            f"there are {counted(count, 'model')}, but --weights gives {len(weights)}. Give one "
            "for each, with a point for decimals."
        )
    return weights

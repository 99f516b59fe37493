"""Recipe files: finding them, and reading their TOML."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable
from importlib import resources
from typing import Any

from loadstone._errors import MissingFileError, UsageError, io_error
from loadstone._formats.reading import decode_text
from loadstone._text import quoted, suggestion
from loadstone._transforms.recipes.rule import STEPS, Rule

_MOST_BYTES = 32 << 20  # a rule for each of 200,000 names
_RULE_KEYS = [field.name for field in dataclasses.fields(Rule)]


def read(name_or_path: str | os.PathLike[str]) -> str:
    """A built-in's name wins over a file of that name, which './name' reaches."""
    folder = resources.files(__package__) / "builtin"
    built_in = {file.name.removesuffix(".toml"): file for file in folder.iterdir()}
    if isinstance(name_or_path, str) and name_or_path in built_in:
        return decode_text(built_in[name_or_path].read_bytes())
    path = os.fsdecode(name_or_path)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (FileNotFoundError, ValueError):  # ValueError: a path that no system allows
        raise MissingFileError(
            path,
            f"there is no such recipe file or built-in recipe.{suggestion(path, built_in)} The "
            f"built-in ones are {', '.join(sorted(built_in))}.",
        ) from None
    except OSError as error:
        raise io_error(path, "read the recipe", error) from error
    if len(data) > _MOST_BYTES:
        raise UsageError(path, "it is too large to be a recipe. Name a TOML file of rules.")
    return decode_text(data)


def parse(text: str) -> tuple[list[Rule], dict[str, Any]]:
    """The rules and the metadata."""
    lines = re.split(r"\r{0,2}\n|\r", text)
    try:
        document = tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = f" Correct the line {quoted(lines[int(place[1]) - 1])}." if place else ""
        raise UsageError(f"it is not valid TOML, as a recipe must be: {error}.{line}") from None
    _require_known(document, ("rule", "metadata"))
    tables, metadata = document.get("rule"), document.get("metadata", {})
    if not tables or not isinstance(tables, list) or not all(type(t) is dict for t in tables):
        raise UsageError("it has no list of rules. Start each rule with the line [[rule]].")
    if not isinstance(metadata, dict):
        raise UsageError("its metadata is not a table. Start it with the line [metadata].")
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_rule(table))
        except UsageError as error:
            source = table.get("source")
            named = f" ({quoted(source)})" if isinstance(source, str) else ""
            raise error._about(f"rule {number}{named}") from None
    return rules, metadata


def _rule(table: dict[str, Any]) -> Rule:
    _require_known(table, _RULE_KEYS)
    # Whoever writes them in another order expects another result, and square tensors hide it.
    written = [key for key, value in table.items() if key in STEPS and value is not False]
    if written != (order := sorted(written, key=STEPS.index)):
        raise UsageError(
            f"its steps happen in the order {', '.join(order)}. Write them in that order, or "
            "chain a second recipe."
        )
    return Rule(**{"source": (), **table})


def _require_known(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise UsageError(
                f"{quoted(key)} is not a key here.{suggestion(key.lower(), known)} The keys are "
                f"{', '.join(known)}."
            )


def render(rules: Iterable[Rule]) -> str:
    """What `parse` reads."""
    tables = (
        "".join(f"{key} = {_literal(value)}\n" for key, value in rule._given().items())
        for rule in rules
    )
    return "\n".join(f"[[rule]]\n{table}" for table in tables)


def _literal(value: Any) -> str:
    """JSON's text, numbers and lists are TOML's too, once no control character is left in them."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)

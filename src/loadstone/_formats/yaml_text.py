"""YAML from a file, held to the limits."""

from __future__ import annotations

from typing import Any

import yaml

from loadstone._errors import FormatError
from loadstone._formats.reading import Input
from loadstone._text import quoted

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_EVENT_COST = 40  # in opcodes, by the time that one takes
# PyYAML lets the errors of int() and its kin through.
_OTHER_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


def parse_yaml(file: Input) -> Any:
    """Plain values. Raises FormatError for bad syntax, and for a key that a mapping repeats."""
    text = file.text("it")
    try:
        _require_modest(file, yaml.parse(text, _LOADER))
        _require_distinct_keys(file, yaml.compose(text, _LOADER))
        return yaml.load(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"line {line} is not valid YAML ({error.problem})"
    except (yaml.YAMLError, *_OTHER_ERRORS) as error:
        cause = f"it is not valid YAML ({' '.join(str(error).split())[:200]})"
    raise FormatError(file.label, f"{cause}. Correct it, and indent with spaces only.")


def _require_modest(file: Input, events: Any) -> None:
    """Hold a document to the limits before it is built, counting an alias as all it stands for."""
    sizes: dict[str | None, int] = {}
    above: list[tuple[str | None, int]] = []  # each open container's anchor, and the count so far
    usage = file.usage
    for event in events:
        cost = _EVENT_COST
        if isinstance(event, yaml.CollectionStartEvent):
            above.append((event.anchor, usage.opcodes))
            file.limits._check("depth", len(above), file.label, "the nesting of its values")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = above.pop()
            sizes[anchor] = usage.opcodes - start
        elif isinstance(event, yaml.AliasEvent):
            cost += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            cost += len(event.value) + event.value.count(":") ** 2 // 1000  # a number in base 60
            sizes[event.anchor] = cost
        usage.charge(cost, file.label, "it holds too many values")


def _require_distinct_keys(file: Input, root: yaml.Node | None) -> None:
    """PyYAML would keep the last, in silence."""
    pending, seen = [root], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, value in node.value:
                if (text := str(key.value)) in keys:
                    raise FormatError(
                        file.label,
                        f"line {key.start_mark.line + 1} repeats the key {quoted(text)}. Remove "
                        "one, or check the indentation and the dashes.",
                    )
                keys.add(text)
                pending.append(value)

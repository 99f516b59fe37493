"""The folding tree that notebooks show. It has no script, and a fixed greatest size."""

from __future__ import annotations

import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from loadstone._text import printable, shortened

if TYPE_CHECKING:
    from jinja2 import Template

T = TypeVar("T")

_MOST_ROWS = 500  # a notebook stores every output, so this is about 80 kB
_MOST_SIBLINGS = 100
_LONGEST_TEXT = 300
_DEEPEST = 12
_SEPARATOR = re.compile(r"[./](?=.)")

# Notebooks typeset text between dollar signs, unless it is under one of the two `ignore` classes.
_TEMPLATE = """\
<div class="loadstone-tree tex2jax_ignore mathjax_ignore"><style>
.loadstone-tree {font: 13px/1.6 ui-monospace, Menlo, Consolas, monospace; overflow-wrap: anywhere}
.loadstone-tree summary {cursor: pointer; display: list-item}
.loadstone-tree details > :not(summary) {margin-left: 1.2em}
.loadstone-tree i {font-style: normal; opacity: .65; margin-left: .6em}
</style><details open><summary><b>{{ title | text }}</b> <i>{{ note | text }}</i></summary>
{% for row in rows recursive %}
{% if row.below %}
<details{{ " open" if loop.length == 1 }}>\
<summary>{{ row.label | text }} <i>{{ row.note | text }}</i></summary>
{{ loop(row.below) }}</details>
{% else %}
<div{% if row.name %} title="{{ row.name | text }}"{% endif %}>\
{{ row.label | text }} <i>{{ row.note | text }}</i></div>
{% endif %}
{% endfor %}
</details></div>"""


class Siblings(NamedTuple):
    total: int
    branches: Iterable[Branch]
    """Made as they are asked for, since few may be shown."""


@dataclass
class Branch:
    label: str
    note: str = ""
    unfold: Callable[[], Siblings] | None = None
    name: str = ""
    """The whole name, of which the label is the end."""
    below: list[Branch] = field(default_factory=list)


def branches_of(
    named: Mapping[str, T],
    describe: Callable[[T], str],
    summarize: Callable[[Collection[T]], str],
    start: int = 0,
) -> Siblings:
    """Names grouped by their next part. They all have the same first `start` characters."""
    groups: dict[str, dict[str, T]] = {}
    for name, value in named.items():
        separator = _SEPARATOR.search(name, start)
        groups.setdefault(name[start : separator.end() if separator else None], {})[name] = value

    def branch(part: str, group: dict[str, T]) -> Branch:
        if len(group) == 1:
            ((name, value),) = group.items()
            return Branch(name[start:], describe(value), name=name if start else "")
        unfold = functools.partial(branches_of, group, describe, summarize, start + len(part))
        return Branch(part.removesuffix("."), summarize(group.values()), unfold)

    return Siblings(len(groups), itertools.starmap(branch, groups.items()))


def render(title: str, note: str, branches: Siblings | list[Branch]) -> str:
    """Upper levels are filled first. What does not fit is counted, and not listed."""
    top = Siblings(len(branches), branches) if isinstance(branches, list) else branches
    root = Branch(title, note, lambda: top)
    waiting, room = deque([(root, 0)]), _MOST_ROWS
    while waiting and room > 0:
        parent, depth = waiting.popleft()
        if parent.unfold is None or depth == _DEEPEST:
            continue
        total, found = parent.unfold()
        parent.below = list(itertools.islice(found, min(room, _MOST_SIBLINGS)))
        waiting.extend((branch, depth + 1) for branch in parent.below)
        if rest := total - len(parent.below):
            parent.below.append(Branch("", f"and {rest:,} more"))
        room -= len(parent.below)
    return _template().render(title=title, note=note, rows=root.below)


@functools.cache
def _template() -> Template:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["text"] = lambda text: shortened(printable(text), _LONGEST_TEXT)
    return environment.from_string(_TEMPLATE)

"""A model: tensors, a config and assets. Transforms take one and return another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from loadstone._filesets.hub_names import CONFIG, Loader
from loadstone._lazy import cached_property
from loadstone._limits import DEFAULT_LIMITS, Limits
from loadstone._models.assets import Assets, render_json
from loadstone._models.history import History, Names
from loadstone._storage.base import Root
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.contents import ByRank, Records
from loadstone._trees.naming import name_extras, name_tensors
from loadstone._trees.rebuild import rebuild


@dataclass(frozen=True)
class Origin:
    """Where a model came from."""

    label: str | None = None
    limits: Limits = DEFAULT_LIMITS
    roots: Sequence[Root] = ()
    """The files that closing the model closes."""
    imports: Sequence[tuple[str, str]] = ()
    files: Sequence[str] = ()
    """The entries of the model's folder that the weights were read from."""
    devices: Mapping[Any, str] = field(default_factory=dict)
    """`LimitUsage.devices`."""
    gradients: Mapping[Any, tuple[bool, bool]] = field(default_factory=dict)
    """`LimitUsage.gradients`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """Immutable and lazy. The models made from one share its files."""

    format: str
    tree: Any
    tensors: dict[str, Tensor]
    """What naming the tree gives."""
    metadata: dict[str, Any] = field(default_factory=dict)
    origin: Origin = Origin()
    records: Records = ()
    assets: Assets = field(default_factory=Assets)
    config_name: str = CONFIG
    """The asset that holds the config."""
    stored_config: dict[str, Any] | None = None
    """The config where no asset holds it: `Contents.config`."""
    layout: str | None = None
    part_of: str | None = None
    by_rank: ByRank | None = None
    loader: Loader | None = None
    """The library that looks for weights of the name that these had."""
    components: Mapping[str, Model] = field(default_factory=dict)
    """By their subfolders. Reach them through the functions in `components`."""
    lists_components: bool = False
    """Whether `tensors` are those of the components, under their paths."""
    history: History = field(default_factory=History)

    @classmethod
    def in_memory(cls, tree: Any, limits: Limits = DEFAULT_LIMITS) -> Model:
        """Of a tree whose leaves are Tensors already."""
        tensors = name_tensors(tree, limits)
        return cls(format="memory", tree=tree, tensors=tensors, origin=Origin(limits=limits))

    @property
    def label(self) -> str | None:
        return self.origin.label

    @property
    def limits(self) -> Limits:
        return self.origin.limits

    @cached_property
    def extras(self) -> dict[str, Any]:
        """Every leaf that is not a tensor, by name."""
        return name_extras(self.tree, self.tensors)

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """Parsed on first use, so that a broken one does not stop `open`. Do not change it."""
        if self.stored_config is not None:
            return self.stored_config
        return self.assets.json(self.config_name)

    def names_by_rank(self) -> list[str]:
        """Those of `by_rank` that are still in the model, without any prefix that was selected."""
        prefix = self.history.prefix
        names = self.by_rank.names if self.by_rank else ()
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def holding(self, tree: Any, history: History | None = None) -> Model:
        """The same model with other tensors."""
        tensors = name_tensors(tree, self.limits, self.label)
        history = history or self.history
        return replace(self, tree=tree, tensors=tensors, records=(), history=history)

    def mapped(self, changed: Mapping[str, Tensor]) -> Model:
        """With the named tensors replaced in their places, and the nesting kept."""
        if not changed:
            return self
        by_identity = {id(self.tensors[name]): tensor for name, tensor in changed.items()}
        return self.holding(rebuild(self.tree, lambda old: by_identity.get(id(old), old)))

    def deriving(
        self,
        tensors: dict[str, Tensor],
        sources: Mapping[str, Names],
        operations: Mapping[str, Names] | None = None,
    ) -> Model:
        """With these flat tensors alone. `sources` is as in `History.deriving`."""
        used = {old for olds in sources.values() for old in olds}
        names = [*self.tensors, *self.extras]
        gone = [n for n in names if n not in used and (n not in tensors or n in sources)]
        return self.holding(tensors, self.history.dropping(gone).deriving(sources, operations))

    def with_config(self, values: Mapping[str, Any]) -> Model:
        """The file is left byte for byte if the values are what it holds."""
        if self.stored_config is None and values == self.config:
            return self
        assets = self.assets.changed({self.config_name: render_json(values)})
        return replace(self, assets=assets, stored_config=None)

    def with_assets(self, files: Mapping[str, bytes | None]) -> Model:
        """With these files added or replaced, or where the value is None, removed."""
        return replace(self, assets=self.assets.changed(files))

    def noting(self, change: str, names: Iterable[str | None] = (None,)) -> Model:
        """With a line for the report: the change, then the names that it concerns."""
        notes = (*self.history.notes, *((change, name) for name in names))
        return replace(self, history=replace(self.history, notes=notes))

    def closing_too(self, *others: Model) -> Model:
        """For a model whose tensors come from several: closing it closes them all."""
        roots = list(dict.fromkeys(r for model in (self, *others) for r in model.origin.roots))
        return replace(self, origin=replace(self.origin, roots=roots))

    def borrowed(self) -> Model:
        """The same model, but closing it leaves the files open."""
        return replace(self, origin=replace(self.origin, roots=()))

    def close(self) -> None:
        for root in self.origin.roots:
            root.close()

    def overview(self) -> str:
        """A sentence on what is there, for errors."""
        tops = dict.fromkeys(name.partition(".")[0] for name in self.tensors)
        if not tops:
            return "It holds no tensors."
        if len(tops) == len(self.tensors):
            return f"Its tensors are {some(self.tensors)}."
        return f"Its names start with {some(tops)}, as in {quoted(next(iter(self.tensors)))}."


Transform = Callable[[Model], Model]

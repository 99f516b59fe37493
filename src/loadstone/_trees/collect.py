"""From the caller's live objects to a tree with Tensors as leaves."""

from __future__ import annotations

import copy
import enum
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

from loadstone._engine.node import Node
from loadstone._errors import MismatchError
from loadstone._frameworks import Framework, framework_of
from loadstone._limits import DEFAULT_LIMITS
from loadstone._tensors.resident import Resident
from loadstone._tensors.sharded import Sharded
from loadstone._tensors.tensor import Tensor, set_stays_numpy
from loadstone._text import quoted
from loadstone._trees import configs, live
from loadstone._trees.contents import HasTree
from loadstone._trees.filling import require_whole
from loadstone._trees.module_state import add_others
from loadstone._trees.naming import SCALARS, join
from loadstone._trees.opaque import RECORD_PARTS, Opaque
from loadstone._trees.plain import UNSTORABLE, Notes, is_plain_array
from loadstone._trees.values import fields_of, is_instance, tuple_like


def collect(tree: Any, notes: Notes | None = None, *, sharded: bool = False) -> Any:
    """Wrap arrays, call `state_dict()` methods, and turn objects with tensors into records.

    Arrays that are spread over a job are refused, unless `sharded` allows them.
    """
    collector = Collector(sharded)
    try:
        result = collector.visit(tree, None)
    except RecursionError:
        raise DEFAULT_LIMITS._exceeded("depth", None, "the tree is nested too deeply") from None
    if notes:
        for path in collector.left_out:
            notes.add(UNSTORABLE, path)
    if collector.frameworks - {"numpy"}:
        for tensor in collector.arrays:
            set_stays_numpy(tensor)
    return result


class Collector:
    """One walk. Whatever is reached twice is made once."""

    def __init__(self, sharded: bool = False) -> None:
        self._takes_sharded = sharded
        self.frameworks: set[str] = set()
        self.arrays: list[Tensor] = []
        self.left_out: list[str] = []
        self._made: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its id taken

    def _remember(self, node: Any, new: Any) -> Any:
        self._made[id(node)] = node, new
        return new

    def _keeps(self, node: Any, path: str | None, key: Any) -> bool:
        """Inside an object. Nobody expects a function to be saved, so those go untold."""
        kept = live.is_kept(node)
        if not kept and not callable(node):
            self.left_out.append(join(path, key))
        return kept

    def visit(self, node: Any, path: str | None, inside: bool = False) -> Any:
        """`inside` an object, what is not state is left out. Elsewhere it stays, to be refused."""
        if type(node) in SCALARS or isinstance(node, Tensor | enum.Enum):
            return node
        if id(node) in self._made:
            return self._made[id(node)][1]
        if isinstance(node, HasTree):
            return node.tree
        require_whole(node, path)
        if configs.is_config(node):
            return self._remember(node, self.visit(configs.values_of(node), path))
        if framework := framework_of(node):
            if is_plain_array(node):
                return node
            if parts := framework.parts(node):
                return self._remember(node, self.visit(parts, path))
            return self._remember(node, self.wrap(node, framework, path))
        if type(node) is Opaque:
            record = self._remember(node, copy.copy(node))
            for part in RECORD_PARTS:
                setattr(record, part, self.visit(getattr(node, part), path))
            return record
        if live.has_state_dict(node):
            return self._remember(node, self.stateful(node, path))
        if isinstance(node, Mapping):
            known = type(node).__module__ == "collections" and isinstance(node, dict)
            mapping: Any = self._remember(node, copy.copy(node) if known else {})
            for key, value in node.items():
                if not inside or self._keeps(value, path, key):
                    mapping[key] = self.visit(value, join(path, key), inside)
                elif known:
                    del mapping[key]
            if type(node) is OrderedDict:
                held = [(k, v) for k, v in vars(node).items() if framework_of(v) and k not in node]
                add_others(mapping, {k: self.visit(v, join(path, k)) for k, v in held})
            return mapping
        if isinstance(node, live.SEQUENCES):
            items = deque(maxlen=node.maxlen) if isinstance(node, deque) else list[Any]()
            if not isinstance(node, tuple):
                self._remember(node, items)
            for index, value in zip(fields_of(node) or range(len(node)), node, strict=True):
                if type(value) in SCALARS:
                    items.append(value)
                elif inside and not self._keeps(value, path, index):
                    items.append(None)  # an activation among layers, which keep their numbers
                else:
                    items.append(self.visit(value, join(path, index), inside))
            return tuple_like(node, items) if isinstance(node, tuple) else items
        if generator := live.generator_of(node):
            return self._remember(node, self.random_state(generator.get(), path))
        return self._object(node, path, inside)

    def stateful(self, node: Any, path: str | None) -> Any:
        if is_instance(node, "torch.nn", "Module"):  # even if all that it holds now is NumPy's
            self.frameworks.add("torch")
        return self.visit(node.state_dict(), path)

    def random_state(self, state: Any, path: str | None) -> Any:
        return self.visit(state, path)

    def wrap(self, array: Any, framework: Framework, path: str | None) -> Tensor:
        try:
            node: Node
            if self._takes_sharded and framework.is_sharded(array):
                node = Sharded(framework.local_shards(array), framework, path or "")
            else:
                node = Resident(array, framework)
            tensor = Tensor(node, framework.encoding(array))
        except MismatchError as error:
            raise error._about(quoted(path or "tensor")) from None
        DEFAULT_LIMITS._check("rank", tensor.ndim, None, f"the rank of {quoted(path or 'tensor')}")
        self.frameworks.add(framework.name)
        if framework.name == "numpy":
            self.arrays.append(tensor)
        return tensor

    def _object(self, node: Any, path: str | None, inside: bool) -> Any:
        """A record of the attributes, if the object is plain data or holds state."""
        if not live.is_data(node) and not live.holds_state(node):
            return node
        # All of a config is meant to be stored, but a dataclass can also be a model.
        inside = inside or live.holds_state(node)
        kind = type(node)
        record = self._remember(node, Opaque(f"{kind.__module__}.{kind.__qualname__}", ()))
        record._state = {
            name: self.visit(value, join(path, name), inside)
            for name, value in live.attributes_of(node).items()
            if not inside or self._keeps(value, path, name)
        }
        return record

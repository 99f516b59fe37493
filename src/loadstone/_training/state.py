"""The tensors of live objects, by name."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from loadstone._dtypes import UINT8
from loadstone._engine.node import Node
from loadstone._frameworks import Framework, framework_of
from loadstone._limits import DEFAULT_LIMITS
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._training.restoring.tensors import identity_of
from loadstone._trees.collect import Collector
from loadstone._trees.naming import name_tensors


def state_dict(obj: Any) -> dict[str, Any]:
    """Every tensor in a nesting of containers and objects, under the name that `save` gives it.

    The values are the live tensors, not copies. One that is reached twice has only its first
    name, except that an object's own `state_dict()` keeps all the names that it gives.

    Args:
        obj: Anything that `save` takes.

    Returns:
        The tensors by name, in the order in which they were reached.

    Raises:
        LimitError: The nesting is too deep, or has too many names.

    Example:
        >>> list(loadstone.state_dict({"layers": [np.ones(2), np.ones(3)], "step": 1}))
        ['layers.0', 'layers.1']
    """
    finder = _Finder()
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for name, tensor in name_tensors(finder.visit(obj, None), DEFAULT_LIMITS).items():
        node = node_of(tensor)
        if id(tensor) not in seen or name in finder.own_names:
            seen.add(id(tensor))
            found[name] = node.array if isinstance(node, _Marker) else tensor
    return found


class _Marker(Node):
    """Stands for any array, even one that could not be stored, such as a meta tensor."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, (), UINT8


class _Finder(Collector):
    def __init__(self) -> None:
        super().__init__()
        self.own_names: set[str] = set()
        self._order: dict[int, int] = {}
        self._markers: dict[Hashable, Tensor] = {}

    def wrap(self, array: Any, framework: Framework, path: str | None) -> Tensor:
        # A module's state dict holds other objects than its parameters, on the same memory.
        tensor = self._markers.setdefault(identity_of(array, framework), Tensor(_Marker(array)))
        self._order.setdefault(id(tensor), len(self._order))
        return tensor

    def random_state(self, state: Any, path: str | None) -> Any:
        # The array in a NumPy generator's state is of no use without the numbers beside it.
        return self.visit(state, path) if framework_of(state) else None

    def stateful(self, node: Any, path: str | None) -> Any:
        earlier = len(self._order)
        state = super().stateful(node, path)
        for name, tensor in name_tensors(state, DEFAULT_LIMITS).items():
            if self._order.get(id(tensor), -1) >= earlier:
                self.own_names.add(name if path is None else f"{path}.{name}")
        return state


def is_sharded(obj: Any) -> bool:
    """Whether any tensor in it is spread over the processes of a job."""
    arrays = state_dict(obj).values()
    return any((owner := framework_of(array)) and owner.is_sharded(array) for array in arrays)

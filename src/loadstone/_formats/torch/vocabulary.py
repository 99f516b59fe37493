"""What a PyTorch checkpoint's pickle may build."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loadstone._formats.torch.quantized import QUANTIZED
from loadstone._formats.torch.sparse import SPARSE
from loadstone._formats.torch.tensors import TENSORS
from loadstone._formats.torch.wrappers import WRAPPERS
from loadstone._pickles.arrays import ARRAYS
from loadstone._pickles.containers import CONTAINERS
from loadstone._pickles.objects import Vocabulary
from loadstone._tensors.tensor import Tensor, set_stays_numpy


def _stays_numpy(make: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*args: Any) -> Any:
        value = make(*args)
        if type(value) is Tensor:
            set_stays_numpy(value)
        return value

    return marked


_MARKED_ARRAYS = Vocabulary(
    {name: _stays_numpy(call) for name, call in ARRAYS.calls.items()},
    {name: _stays_numpy(finish) for name, finish in ARRAYS.finishes.items()},
    ARRAYS.takes_data,
)

VALUES = CONTAINERS | _MARKED_ARRAYS | TENSORS | WRAPPERS | QUANTIZED | SPARSE

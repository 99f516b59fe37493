"""Open, load and convert model checkpoints: with no framework, running no code, lazily."""

import lazy_loader as _lazy_loader

# What most programs need is imported now, so that the first load does not wait for it.
from loadstone._formats import safetensors as _safetensors  # noqa: F401
from loadstone._formats.torch import zip as _torch_zip  # noqa: F401
from loadstone._loading import load as _load  # noqa: F401

__version__ = "0.2.0"

__getattr__, _, _names = _lazy_loader.attach_stub(__name__, __file__)
# `import *` and tools that look at every name must not import Lightning.
__all__ = [name for name in _names if name != "lightning"]


def __dir__() -> list[str]:
    return __all__.copy()

"""How torch modules name their state, and what their own loading hooks make of a state dict."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# The attributes in which wrappers keep the module. The hooks of these hide them from state dicts.
_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPED = ("_orig_mod", "module", *_HIDDEN)


def _wrapped_attribute(module: Any) -> str | None:
    """Where torch.compile, DDP, FSDP or activation checkpointing keeps the module that it wraps."""
    for name in _WRAPPED:
        if name in module._modules and (name != "module" or _is_parallel(module)):
            return name
    return None


def _is_parallel(module: Any) -> bool:
    return isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)


def key_in(module: Any, key: str) -> str:
    """The module's own key for one that was saved with other wrappers, or with none."""
    parts, own = key.split("."), []
    while True:
        while inner := _wrapped_attribute(module):
            own += [] if inner in _HIDDEN else [inner]
            module = module._modules[inner]
        while len(parts) > 1 and parts[0] in _WRAPPED and parts[0] not in module._modules:
            del parts[0]
        if len(parts) == 1 or module._modules.get(parts[0]) is None:
            return ".".join(own + parts)
        module = module._modules[parts[0]]
        own.append(parts.pop(0))


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPED)


def _key_of(name: str) -> str:
    """From a path of attributes to its form in a state dict."""
    return ".".join(part for part in name.split(".") if part not in _HIDDEN)


def prefix_of(name: str) -> str:
    return f"{key}." if (key := _key_of(name)) else ""


def hooked_modules(root: Any, keys: Iterable[str]) -> dict[str, Any]:
    """By path, the outermost modules above those keys that have their own way of loading."""
    prefixes = {
        key[: end + 1] for key in keys for end in range(-1, len(key)) if end < 0 or key[end] == "."
    }
    found: dict[str, Any] = {}
    pending = [("", root)] if prefixes else []
    while pending:
        name, module = pending.pop()
        if _has_hooks(module) or (module is root and _overrides(module, "load_state_dict")):
            found[name] = module
            continue
        for attribute, child in module._modules.items():
            path = f"{name}.{attribute}" if name else attribute
            if child is not None and prefix_of(path) in prefixes:
                pending.append((path, child))
    return found


def _overrides(module: Any, method: str) -> bool:
    return getattr(type(module), method) is not getattr(torch.nn.Module, method)


def _has_hooks(module: Any) -> bool:
    """Those of torch.distributed only undo what their wrappers do to names and shards."""
    hooks = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    homes = (str(getattr(getattr(hook, "hook", hook), "__module__", "")) for hook in hooks)
    is_own = any(not home.startswith("torch.distributed.") for home in homes)
    return is_own or _overrides(module, "_load_from_state_dict")


def spare_copy(module: Any, *, with_values: bool) -> Any | None:
    """A copy to try a state dict on, or None if none can be made. Without values, it is on meta."""
    stand_ins: dict[int, Any] = {}
    for _, tensor in _all_tensors(module):
        if not torch.nn.parameter.is_lazy(tensor) and not tensor.is_quantized:
            new = (
                tensor.detach().clone() if with_values else meta_tensor(tensor.shape, tensor.dtype)
            )
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            stand_ins[id(tensor)] = torch.nn.Parameter(new, False) if is_parameter else new
    try:
        return copy.deepcopy(module, stand_ins)
    except Exception:  # whatever a lock, a process group or the module's own code raises
        return None


def _all_tensors(root: Any) -> Iterator[tuple[str, Any]]:
    """Parameters, buffers, and tensors that are plain attributes."""
    for name, module in root.named_modules():
        for attribute, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if isinstance(value, torch.Tensor):
                yield prefix_of(name) + attribute, value


def meta_tensor(shape: Any, dtype: Any) -> Any:
    """`dtype` may be the name of one."""
    dtype = getattr(torch, dtype, torch.uint8) if isinstance(dtype, str) else dtype
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def with_versions(state: dict[str, Any], versions: dict[str, Any] | None) -> Any:
    """`versions` is what a state dict has as `_metadata`."""
    ordered: Any = OrderedDict(state)
    ordered._metadata = copy.deepcopy(versions)
    return ordered


def load_leniently(module: Any, state: Any, is_root: bool) -> tuple[list[str], list[str]]:
    """Load it, and return the missing and the unexpected keys."""
    # A parent does not call its children's load_state_dict, so their overrides do not count.
    load = module.load_state_dict if is_root else torch.nn.Module.load_state_dict.__get__(module)
    parameters = inspect.signature(load).parameters
    takes_strict = "strict" in parameters or any(
        p.kind is p.VAR_KEYWORD for p in parameters.values()
    )
    result = load(state, strict=False) if takes_strict else load(state)
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))


def rehearse(spare: Any, state: Any, is_root: bool) -> tuple[list[str], list[str]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real load gives them
        return load_leniently(spare, state, is_root)


def on_meta(root: Any) -> list[str]:
    """The keys of the tensors that have no storage."""
    return [key for key, tensor in _all_tensors(root) if tensor.is_meta]


def unwritten_buffers(root: Any) -> list[str]:
    """The keys of the buffers that `to_empty` has probably left as it found their memory.

    torch keeps no record of that call, but it counts the writes to each tensor. Constructors write
    their parameters in place, so a model in which none was ever written has been emptied.
    """
    layers = [module for module in root.modules() if hasattr(module, "reset_parameters")]
    parameters = [tensor for layer in layers for tensor in layer.parameters(recurse=False)]
    if not parameters or not all(map(_is_unwritten, parameters)):
        return []
    buffers = root.named_buffers()
    return [_key_of(name) for name, buffer in buffers if _is_unwritten(buffer) and buffer.numel()]


def _is_unwritten(tensor: Any) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    return not tensor._version

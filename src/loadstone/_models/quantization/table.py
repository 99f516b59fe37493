"""The table of schemes, and the search for their groups."""

from __future__ import annotations

from loadstone._models.quantization import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
    others,
)
from loadstone._models.quantization.groups import Group, Scheme, Tensors

# The first to find a group has it.
SCHEMES = (
    bitsandbytes.SCHEME,
    awq.SCHEME,
    gptq.SCHEME,
    mlx.SCHEME,
    mxfp4.SCHEME,
    compressed_tensors.SCHEME,
    modelopt.SCHEME,
    fp8.SCHEME,
    others.SCHEME,
)
ENDINGS = tuple({ending for scheme in SCHEMES for ending in scheme.endings})


def scheme_named(method: str | None) -> Scheme | None:
    """The scheme that decodes a config's `quant_method`."""
    return next((s for s in SCHEMES[:-1] if method == s.name or method in s.aliases), None)


def find_groups(tensors: Tensors, method: str | None) -> list[tuple[Scheme, Group]]:
    """Every quantised group. No config is needed, but its method settles what names cannot."""
    if named := scheme_named(method):
        method = named.name
    found = []
    taken: set[str] = set()
    candidates = [name for name in tensors if name.endswith(ENDINGS)]
    for scheme in SCHEMES:
        for name in candidates:
            if name in taken or not name.endswith(scheme.endings):
                continue
            group = scheme.find(name, tensors, method)
            if group and taken.isdisjoint(group.members.values()):
                found.append((scheme, group))
                taken.update(group.members.values())
        candidates = [name for name in candidates if name not in taken]
    return found

"""Shards of a mesh that spans only some ranks, which the ranks of other meshes may hold too.

Under FSDP with tensor parallelism, for one, each tensor-parallel rank has its own copy of a norm's
shards, and nothing in their placements says so.
"""

from __future__ import annotations

from typing import Any, Literal

from loadstone._errors import MismatchError
from loadstone._filesets.sharded.names import parse_chunk
from loadstone._text import quoted

Verdict = Literal["repeat", "variant"]
"""Of a shard that a lower rank writes: it has the same values here, or has drifted apart."""


def judge(claims: list[dict[str, Any]], label: str) -> list[dict[str, Verdict]]:
    """Each claim has a digest of the rank's `names`, and the form and digest of its `shards`."""
    firsts: dict[str, dict[str, Any]] = {}
    verdicts: list[dict[str, Verdict]] = [{} for _ in claims]
    for claim, verdict in zip(claims, verdicts, strict=True):
        for shard, (form, digest) in claim["shards"].items():
            first = firsts.setdefault(shard, claim)
            if first is claim:
                continue
            first_form, first_digest = first["shards"][shard]
            if form != first_form or (digest != first_digest and claim["names"] != first["names"]):
                raise MismatchError(
                    label,
                    f"{quoted(parse_chunk(shard)[0])} is another tensor on each stage of the "
                    "pipeline, so nothing was saved. Name the optimizer's state by parameter, as "
                    "torch.distributed.checkpoint.state_dict.get_state_dict does.",
                )
            verdict[shard] = "repeat" if digest == first_digest else "variant"
    return verdicts

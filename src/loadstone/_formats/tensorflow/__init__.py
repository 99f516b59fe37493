"""TensorFlow checkpoints: tensor bundles, the older V1 files, and the files that point at them."""

from __future__ import annotations

from loadstone._formats.reading import Input
from loadstone._formats.tensorflow import files
from loadstone._trees.contents import Contents


def read(file: Input) -> Contents | None:
    if not files.is_table(file):
        target = files.follow(file)
        if target is None:
            files.refuse_fragment(file)
            return None
        file = target
    # Imported only now: every pickle passes through here.
    from loadstone._formats.protobuf import Budget
    from loadstone._formats.tensorflow import bundle, sstable, v1

    budget = Budget(file.usage, file.label)
    blocks = sstable.blocks(file, budget)
    describe = v1.read if v1.starts(blocks[0], budget) else bundle.read
    return describe(file, blocks, budget)

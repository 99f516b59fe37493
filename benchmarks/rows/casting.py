"""Casting a model while converting it."""

from benchmarks.harness import OURS, Command, Row
from benchmarks.rows.core import LOADSTONE
from benchmarks.workloads import half

_CAST = [LOADSTONE, "convert", "{source}", "{out}/model/", "--dtype", "fp16"]
_COPY = ["sh", "-c", 'cp -R "$0" "$1" && sync "$1"/*', "{source}", "{out}/model"]

ROWS = [
    Row(
        "cast",
        "Convert half to float16, synced",
        half,
        {
            OURS: Command(_CAST),
            "cp and sync": Command(_COPY),
            "loadstone without its kernels": Command(["env", "LOADSTONE_KERNELS=numpy", *_CAST]),
        },
        ["cp and sync"],
        1 / 1.2,
        most_mib=200,
    )
]

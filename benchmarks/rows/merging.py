"""Merging models, beside mergekit."""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.rows.core import LOADSTONE
from benchmarks.rows.dequantizing import copy_of
from benchmarks.workloads import half, half_tuned

# mergekit's own environment can be named by putting its command on PATH.
_MERGEKIT = shutil.which("mergekit-yaml") or str(Path(sys.executable).with_name("mergekit-yaml"))
_SYNCED = '"$0" "$1" "$2" --quiet --no-write-model-card && sync "$2"/*'


def _config(data: Path, method: str, parameters: dict, **others: str) -> Path:
    """A folder with the file, and links to the models so that they are read into the cache."""
    folder = data / f"merge-{method}"
    folder.mkdir(exist_ok=True)
    tuned = [half_tuned(data, number) for number in (1, 2)]
    for model in [half(data), *tuned]:
        if not (link := folder / f"{model.name}.safetensors").exists():
            link.symlink_to(model / "model.safetensors")
    models = [{"model": str(model), "parameters": parameters} for model in tuned]
    config = {"merge_method": method, "models": models, "dtype": "bfloat16", **others}
    (folder / "merge.yml").write_text(json.dumps(config))
    return folder


def linear(data: Path) -> Path:
    return _config(data, "linear", {"weight": 0.5})


def ties(data: Path) -> Path:
    return _config(data, "ties", {"weight": 0.5, "density": 0.5}, base_model=str(half(data)))


_CONTENDERS = {
    OURS: Command([LOADSTONE, "merge", "{source}/merge.yml", "{out}/model/"]),
    "mergekit": Command(["sh", "-c", _SYNCED, _MERGEKIT, "{source}/merge.yml", "{out}/model"]),
    "cp and sync of one": copy_of("{source}/../half"),
}
ROWS = [
    Row("linear", "Linear merge of two halves, synced", linear, _CONTENDERS, ["mergekit"], 6, 300),
    Row("ties", "TIES merge of two halves, synced", ties, _CONTENDERS, ["mergekit"], 8, 500),
]

"""Targets for single files. A target is a list of seeds, each with a way to try a mutation."""

import json
import re
import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
SUFFIXES = [".safetensors", ".pt", ".npz", ".pdparams"]
LARGEST = 40_000
LIMITS = {"opcodes": 300_000, "names": 30_000, "expansion_bytes": 1 << 20}


def exercise(path: Path, data: bytes) -> None:
    import loadstone
    from loadstone._cli.outline import outline

    limits = loadstone.Limits(**LIMITS)
    # Without checksums, or few mutations would get as far as a parser.
    with loadstone.open(path, verify=False, limits=limits) as checkpoint:
        repr((dict(checkpoint.extras), checkpoint.tied, checkpoint.metadata))
        loadstone.load(checkpoint, verify=False)
        turn = zlib.crc32(data) % 12  # the slower jobs take turns
        if turn < len(SUFFIXES):
            loadstone.convert(checkpoint, path.parent / f"out{SUFFIXES[turn]}", dry_run=True)
        elif turn == len(SUFFIXES):
            list(outline(checkpoint, {}, {}, fold=True, lines="|`|"))


def _swapped(file: Path, opened: Path, data: bytes) -> None:
    whole = file.read_bytes()
    file.write_bytes(data)
    try:
        exercise(opened, data)
    finally:
        file.write_bytes(whole)


def format_seeds(target: str, cases: list[Path], scratch: Path) -> list:
    seeds = []
    for number, (manifest, expected) in enumerate(read_cases(cases, target)):
        copy = shutil.copytree(
            manifest.parent, scratch / str(number), copy_function=shutil.copyfile
        )
        for file in sorted(copy.rglob("*")):
            described = file.name in ("expected.json", "as-transformers.json", "config.json")
            if file.is_file() and not described and file.stat().st_size <= LARGEST:
                seeds.append((file.read_bytes(), partial(_swapped, file, copy / expected["open"])))
    return seeds


def pickle_seeds(cases: list[Path], scratch: Path) -> list:
    seeds = []
    for manifest, expected in read_cases(cases, "torch-zip"):
        path = manifest.with_name(expected["open"])
        if path.stat().st_size <= LARGEST and zipfile.is_zipfile(path) and "crc" not in str(path):
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            record = next(name for name in members if name.endswith("data.pkl"))

            def attempt(data, members=members, record=record):
                with zipfile.ZipFile(scratch / "m.pt", "w") as archive:
                    for name, content in (members | {record: data}).items():
                        archive.writestr(name, content)
                exercise(scratch / "m.pt", data)

            seeds.append((members[record], attempt))
    return seeds


def entry_seeds(cases: list[Path], scratch: Path) -> list:
    seeds = []
    for path in sorted(ROOT.glob("tests/data/**/*.safetensors")):
        whole = path.read_bytes()
        end = 8 + int.from_bytes(whole[:8], "little")
        header = json.loads(whole[8:end])

        def attempt(data, header=header, values=whole[end:]):
            text = json.dumps(header | {"__metadata__": {"loadstone": data.decode("latin-1")}})
            (scratch / "m").write_bytes(len(text).to_bytes(8, "little") + text.encode() + values)
            exercise(scratch / "m", data)

        if entry := (header.get("__metadata__") or {}).get("loadstone"):
            seeds.append((entry.encode(), attempt))
    return seeds


def recipe_seeds(cases: list[Path], scratch: Path) -> list:
    import numpy as np

    import loadstone

    names = ["bert/embeddings/word_embeddings", "bert.encoder.layer.0.output.dense.weight", "a"]
    tensors = loadstone.open({name: np.zeros((4, 6)) for name in names})

    def attempt(data):
        (scratch / "r.toml").write_bytes(data)
        loadstone.load(loadstone.Recipe.load(scratch / "r.toml")(tensors))

    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    built_in = [path.read_text() for path in sorted(ROOT.glob("src/**/recipes/**/*.toml"))]
    return [(text.encode(), attempt) for text in blocks + built_in]


def read_cases(cases: list[Path], format_name: str) -> list:
    manifests = sorted(manifest for folder in cases for manifest in folder.rglob("expected.json"))
    found = [(manifest, json.loads(manifest.read_text())) for manifest in manifests]
    return [case for case in found if case[1].get("format") == format_name]

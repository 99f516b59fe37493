"""Fuzz the parsers with atheris. Anything but a LoadstoneError is a finding.

    python fuzz/run.py [--seconds 300] [--jobs 2] [--cases FOLDER]... [TARGET]...

A case is a folder with an expected.json that gives its `format` and what to `open`. Each target
mutates one file of a case of its format at a time. Inputs and findings go to build/fuzz.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORMATS = [
    *("torch-zip", "torch-legacy", "torch-tar", "torchscript", "torch-dcp", "safetensors"),
    *("tf-bundle", "tf-v1", "paddle", "npy", "npz", "gguf", "flax", "onnx"),
]
# "pickle" mutates the pickle inside a torch zip, "entry" the JSON of the loadstone metadata.
TARGETS = [*FORMATS, "pickle", "entry", "recipe"]
SUFFIXES = [".safetensors", ".pt", ".npz", ".pdparams"]
LARGEST = 40_000


def exercise(path: Path, data: bytes) -> None:
    import loadstone
    from loadstone._cli.outline import outline

    limits = loadstone.Limits(opcodes=300_000, names=30_000, expansion_bytes=1 << 20)
    # Without checksums, or few mutations would get as far as a parser.
    with loadstone.open(path, verify=False, limits=limits) as checkpoint:
        repr((dict(checkpoint.extras), checkpoint.tied, checkpoint.metadata))
        loadstone.load(checkpoint, verify=False)
        turn = zlib.crc32(data) % 12  # the slower jobs take turns
        if turn < len(SUFFIXES):
            loadstone.convert(checkpoint, path.parent / f"out{SUFFIXES[turn]}", dry_run=True)
        elif turn == len(SUFFIXES):
            list(outline(checkpoint, {}, fold=True, lines="|`|"))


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


def entry_seeds(scratch: Path) -> list:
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


def recipe_seeds(scratch: Path) -> list:
    import numpy as np

    import loadstone

    names = ["bert/embeddings/word_embeddings", "bert.encoder.layer.0.output.dense.weight", "a"]
    tensors = loadstone.open({name: np.zeros((4, 6)) for name in names})

    def attempt(data):
        (scratch / "r.toml").write_bytes(data)
        loadstone.load(loadstone.Recipe.load(scratch / "r.toml")(tensors))

    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    built_in = [path.read_text() for path in sorted(ROOT.glob("src/**/*.toml"))]
    return [(text.encode(), attempt) for text in blocks + built_in]


def read_cases(cases: list[Path], format_name: str) -> list:
    manifests = sorted(manifest for folder in cases for manifest in folder.rglob("expected.json"))
    found = [(manifest, json.loads(manifest.read_text())) for manifest in manifests]
    return [case for case in found if case[1].get("format") == format_name]


def fuzz(target: str, cases: list[Path], options: list[str]) -> None:
    import atheris

    with atheris.instrument_imports(
        include=["loadstone"], exclude=["loadstone._tensors", "loadstone._engine"]
    ):
        import importlib
        import pkgutil

        import loadstone

        for module in pkgutil.walk_packages(loadstone.__path__, "loadstone."):
            if re.match(r"loadstone\._(formats|recipes)\.", module.name):
                importlib.import_module(module.name)

    warnings.simplefilter("ignore")
    inputs = ROOT / "build" / "fuzz" / target
    inputs.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="loadstone-fuzz-"))
    if target == "pickle":
        seeds = pickle_seeds(cases, scratch)
    elif target in FORMATS:
        seeds = format_seeds(target, cases, scratch)
    else:
        seeds = {"entry": entry_seeds, "recipe": recipe_seeds}[target](scratch)
    if not seeds:
        sys.exit(f"no case of {target}: name a folder of them with --cases")
    for number, (data, _) in enumerate(seeds[:256]):
        (inputs / f"seed-{number}").write_bytes(bytes([number]) + data)

    def one_input(data: bytes) -> None:  # the first byte picks the case
        try:
            if data:
                seeds[data[0] % len(seeds)][1](data[1:])
        except loadstone.LoadstoneError:
            return

    atheris.Setup([sys.argv[0], f"-artifact_prefix={inputs}-", *options], one_input)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cases", type=Path, action="append", default=[ROOT / "tests" / "data"])
    parser.add_argument("--replay", help="run the one target on this finding")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.replay or arguments.here:
        target = arguments.targets[0]
        search = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-rss_limit_mb=1500"]
        options = (
            [arguments.replay] if arguments.replay else [*search, f"{ROOT}/build/fuzz/{target}"]
        )
        fuzz(target, arguments.cases, options)

    def run(target: str) -> bool:
        cases = [f"--cases={folder}" for folder in arguments.cases[1:]]
        command = [sys.executable, __file__, "--here", f"--seconds={arguments.seconds}", target]
        with tempfile.TemporaryDirectory() as scratch:  # libFuzzer exits without cleaning up
            result = subprocess.run(
                [*command, *cases], capture_output=True, env=os.environ | {"TMPDIR": scratch}
            )
        log = (result.stderr + result.stdout).decode(errors="replace").splitlines()
        done = [line for line in log if line.startswith("Done")]
        told = [line[:200] for line in log if not line.startswith(("#", "INFO"))][-30:]
        print(f"{target}:", *(told if result.returncode else done), sep="\n  ", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(arguments.jobs) as pool:
        return 0 if all(list(pool.map(run, arguments.targets or TARGETS))) else 1


if __name__ == "__main__":
    sys.exit(main())

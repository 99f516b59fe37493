"""Fuzz the parsers with atheris. Anything but a LoadstoneError is a finding.

    python -m fuzz.run [--seconds 300] [--jobs 2] [--cases FOLDER]... [TARGET]...

A case is a folder with an expected.json that gives its `format` and what to `open`, or with a
case.json and an `input` folder. Each target mutates one file of one of its cases at a time. Inputs
and findings go to build/fuzz.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.files import ROOT
from fuzz.targets import TARGETS, mutate_json


def fuzz(target: str, cases: list[Path], options: list[str]) -> None:
    import atheris

    with atheris.instrument_imports(
        include=["loadstone"], exclude=["loadstone._tensors", "loadstone._engine"]
    ):
        import importlib
        import pkgutil

        import loadstone

        for module in pkgutil.walk_packages(loadstone.__path__, "loadstone."):
            if re.match(r"loadstone\._(formats|filesets|models|transforms)\.", module.name):
                importlib.import_module(module.name)

    warnings.simplefilter("ignore")
    inputs = ROOT / "build" / "fuzz" / target
    inputs.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="loadstone-fuzz-"))
    seeds = TARGETS[target](cases, scratch)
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

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        changed = mutate_json(data[1:], random.Random(seed)) if seed % 4 else None
        return (data[:1] + changed)[:most] if changed else atheris.Mutate(data, most)

    arguments = [sys.argv[0], f"-artifact_prefix={inputs}-", *options]
    atheris.Setup(arguments, one_input, custom_mutator=mutate)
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
        command = [
            sys.executable,
            "-m",
            "fuzz.run",
            "--here",
            f"--seconds={arguments.seconds}",
            target,
        ]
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

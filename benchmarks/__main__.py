"""Measure the rows, and print them as a Markdown table."""

import argparse
import compileall
import importlib.util
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks import rows
from benchmarks.harness import OURS, Result, measure


def _cell(result: Result, label: str) -> str:
    memory = f", {result.mib[label]:,.0f} MiB" if label in result.mib else ""
    return f"{result.median(label):#.3g} s{memory}"


def _line(result: Result) -> str:
    row = result.row
    others = [label for label in row.contenders if label not in (OURS, result.peer)]
    needs = [f"{row.required:.2g}x"] if row.required else []
    needs += [f"under {row.most_mib} MiB"] if row.most_mib else []
    cells = [
        row.title,
        _cell(result, OURS),
        f"{result.peer} {_cell(result, result.peer)}",
        f"**{result.ratio:#.3g}x**",
        ", ".join(needs) + ("" if result.holds else " (missed)"),
        "; ".join(f"{label} {_cell(result, label)}" for label in others),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    modules = [module.name for module in pkgutil.iter_modules(rows.__path__)]
    known = {
        row.key: row
        for name in sorted(modules, key=lambda name: name != "core")
        for row in importlib.import_module(f"{rows.__name__}.{name}").ROWS
    }
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(known)}")
    parser.add_argument("--runs", type=int, default=5, help="for each contender")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(tempfile.gettempdir(), "loadstone-benchmarks"),
        help="a folder on the disk to measure, with 40 GB free; its files are reused",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(known):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    # Installing a wheel compiles it, as it did the peers; an editable install does not.
    compileall.compile_dir(Path(importlib.util.find_spec("loadstone").origin).parent, quiet=1)
    arguments.data.mkdir(parents=True, exist_ok=True)
    print("| Work | loadstone | Peer | Ratio | Required | Also measured |")
    print("|---|---|---|---|---|---|")
    results = []
    for key in arguments.rows or known:
        if lacking := known[key].lacks():
            print(f"Skipped {key}, which needs {lacking}.", file=sys.stderr)
            continue
        results.append(measure(known[key], arguments.data, arguments.runs))
        print(_line(results[-1]), flush=True)
    return 0 if all(result.holds for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Has mergekit (0.1.5) make each merge of `merge_models`, and keeps its answers.

Run it from the project's folder, with mergekit installed: python tests/data/merges/make.py
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import load_file, save_file

HERE = Path(__file__).resolve().parent


def main():
    sys.path.insert(0, str(HERE.parent.parent))
    from merge_models import MERGES, write_models

    options = MergeOptions(quiet=True, write_model_card=False)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_models(Path())
        for name, config in MERGES.items():
            run_merge(MergeConfiguration.model_validate(config), name, options)
            files = Path(name).glob("*.safetensors")
            state = {key: value for file in files for key, value in load_file(file).items()}
            save_file(state, HERE / f"{name}.safetensors")


if __name__ == "__main__":
    main()

"""Which file the caller means by a folder, or by a name that is not quite a file's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from loadstone._errors import FormatError, LoadstoneError, MissingFileError
from loadstone._filesets.hub_names import INDEX
from loadstone._filesets.unsupported import explain_folder
from loadstone._formats.reading import Input
from loadstone._formats.tensorflow import files as tensorflow
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._storage.folders import Folder
from loadstone._storage.locate import url_hint
from loadstone._text import some, suggestion

_DCP_METADATA = (".metadata", "__0.metadata")
_SHARD_NUMBER = re.compile(r"-\d+-of-(\d+)(?=\.\w+$|$)")
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|pth\.tar|pt\.tar|ptl|jit|torchscript|ckpt(-\d+)?|pkl|pickle|gguf"
    r"|np[yz]|pdparams|pdopt|keras|h5|hdf5|msgpack|flax|onnx|nemo|joblib|distcp|index|index\.json)$"
    r"|-\d{5}-of-\d{5}$|^checkpoint_\d+$",
    re.IGNORECASE,
)
# What Trainer and accelerate save beside a model.
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict)"
    r"(_\d+)?\.(bin|pt|pth|pkl)"
)
_NOT_WEIGHTS = re.compile(
    r"\.(jsonl?|txt|md|rst|ya?ml|toml|ini|cfg|py|ipynb|sh|log|csv|tsv|html|pdf|png|jpe?g|gif|svg"
    r"|jinja|tiktoken|vocab|spm|meta|pbtxt|lock|tmp|part|incomplete|sha\d*|md5)$"
    r"|^(readme|licen[cs]e|notice|makefile|dockerfile|modelfile|events\.out\.|fingerprint\.pb)"
    r"|^keras_metadata\.pb$"
    r"|^(tokenizer|spiece|sentencepiece).*\.model$",
    re.IGNORECASE,
)


class NoSingleCheckpointError(FormatError):
    """A folder holds none, or several."""


def find(folder: Folder, name: str) -> str:
    """The file to read, given a name in the folder, or '' for the folder itself."""
    if not name:
        return _search(folder)
    if folder.has(name):
        shard = tensorflow.DATA_SHARD.fullmatch(name)  # raw values could pass for any format
        return f"{shard[1]}.index" if shard and folder.has(f"{shard[1]}.index") else name
    if folder.has(name + INDEX):
        return name + INDEX
    if found := tensorflow.resolve(folder, name):
        return found
    names = folder.names()
    longer = [other for other in names if other.startswith((f"{name}.", f"{name}-"))]
    for other in longer:
        shard = tensorflow.DATA_SHARD.fullmatch(other)
        if (shard and shard[1] == name) or other == f"{name}.pdiparams":
            return other  # a prefix after all; reading this file tells what is wrong
    hint = f" Names that start with it: {some(longer, 4)}." if longer else ""
    hint = suggestion(name, names) or hint or url_hint(folder.describe(name)) or " Check the path."
    raise MissingFileError(folder.describe(name), f"there is no such file or folder.{hint}")


def _search(folder: Folder) -> str:
    if found := next(filter(folder.has, _DCP_METADATA), None):
        return found
    if folder.has(tensorflow.STATE):
        with _opened(folder, tensorflow.STATE) as file:
            if tensorflow.is_state(file):
                return tensorflow.STATE
    if folder.has(tensorflow.VARIABLES):
        return tensorflow.VARIABLES
    names = [name for name in folder.names() if not name.startswith(".")]
    weights = [name for name in names if _WEIGHTS.search(name)]
    models = [name for name in weights if not _TRAINING_STATE.fullmatch(name)]
    candidates = _candidates(folder, models, names) or _candidates(folder, weights, names)
    if not candidates:
        if error := explain_folder(folder, names):
            raise error
        others = (name for name in names if not _NOT_WEIGHTS.search(name) and folder.has(name))
        candidates = [only] if (only := next(others, "")) and not next(others, "") else []
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise NoSingleCheckpointError(
            folder.label,
            f"the folder holds several checkpoints: {some(candidates, 20)}. Name the one to open.",
        )
    holds = f"It holds {some(names)}" if names else "It is empty, or cannot be listed"
    raise NoSingleCheckpointError(
        folder.label, f"there is no checkpoint in the folder. {holds}; name the weights file."
    )


def _candidates(folder: Folder, weights: list[str], names: list[str]) -> list[str]:
    """One file for each checkpoint, however many files that has."""
    from loadstone._filesets.dcp.ranks import SHARD

    present = set(names)
    sets: dict[str, str] = {}
    for name in weights:
        whole = _SHARD_NUMBER.sub("", name)
        if shard := tensorflow.DATA_SHARD.fullmatch(name):
            key = f"{shard[1]}.index"
        elif whole + INDEX in present:
            key = whole + INDEX
        elif (stem := re.sub(r"_\d{5}\.weights\.h5$", ".weights.json", name)) != name:
            key = stem if stem in present else name
        elif name.endswith(".distcp") or SHARD.fullmatch(name):
            key = name.rpartition(".")[2] + "/"
        elif _SHARD_NUMBER.search(name):
            key = _SHARD_NUMBER.sub(r"-of-\1", name)
        else:
            key = name
        sets.setdefault(key, key if key in present else name)
    candidates = [name for name in sets.values() if folder.has(name)]
    models = [name for name in candidates if name.lower().endswith(".onnx")]
    if len(models) == 1 and len(candidates) > 1:
        from loadstone._formats.onnx import data_files

        # If the model is damaged, the list of candidates is still the better answer.
        with contextlib.suppress(LoadstoneError), _opened(folder, models[0]) as file:
            data = data_files(file) - {models[0]}
            return [name for name in candidates if name not in data]
    return candidates


@contextlib.contextmanager
def _opened(folder: Folder, name: str) -> Iterator[Input]:
    with contextlib.closing(folder.open(name)) as root:
        yield Input(root, name, folder, LimitUsage(DEFAULT_LIMITS), [])

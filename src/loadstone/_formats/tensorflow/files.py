"""Telling the files of a TensorFlow checkpoint apart, and how one leads to another."""

from __future__ import annotations

import os
import posixpath
import re

from loadstone._errors import CUT_SHORT, DamagedError, FormatError, MissingFileError
from loadstone._formats.reading import Input, decode_text
from loadstone._storage.folders import Folder
from loadstone._text import quoted, some

MAGIC, FOOTER = bytes.fromhex("57fb808b247547db"), 48
STATE = "checkpoint"
VARIABLES = "variables/variables.index"
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
DATA_SHARD = re.compile(r"(.*)\.data-\d{5,9}-of-\d{5,9}", re.ASCII)
V1_SHARD = re.compile(r"(.*)-(\d{5}|\?{5})-of-(\d{5})", re.ASCII)

_IS_STATE = re.compile(r"^[ \t]*(all_)?model_checkpoint_paths?[ \t]*:", re.MULTILINE)
_LATEST = re.compile(
    rb"^[ \t]*model_checkpoint_path[ \t]*:\s*"
    rb"""("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')""",
    re.MULTILINE,
)
_ESCAPE = re.compile(rb"\\([0-3]?[0-7]{1,2}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|.)")
_LETTERS = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_LONGEST_PATH = 1 << 14
# The empty key comes first, with a bundle's header or a V1 file's list of tensors.
_TABLE_START = re.compile(rb"\0\0(.\x08.{1,7}\x1a|([\x80-\xff]{0,3}[\0-\x7f]\n){3})", re.DOTALL)


def resolve(folder: Folder, prefix: str) -> str | None:
    """The index or first shard of the checkpoint that TensorFlow calls by this prefix."""
    if "-?????-of-" in prefix:
        options = [prefix.replace("-?????-of-", "-00000-of-")]
    else:
        options = [f"{prefix}.index", f"{prefix}-00000-of-00001"]
    if found := next(filter(folder.has, options), None):
        return found
    shards = (V1_SHARD.fullmatch(name) for name in folder.names())
    return next((shard[0] for shard in shards if shard and shard[1] == prefix), None)


def is_table(file: Input) -> bool:
    """Whether this is a sorted table, as an index and a V1 file are."""
    size = file.source.size
    tail = file.head if size == len(file.head) else file.source.read(size - len(MAGIC), len(MAGIC))
    return size >= FOOTER and tail.endswith(MAGIC)


def is_state(file: Input) -> bool:
    """Whether this is the text file that names the latest checkpoint of its folder."""
    return b"\0\0" not in file.head and _IS_STATE.search(decode_text(file.head)) is not None


def follow(file: Input) -> Input | None:
    """The checkpoint that a `checkpoint` file, a `.meta` graph or a SavedModel stands for."""
    name = posixpath.basename(file.name)
    if is_state(file):
        return _latest(file)
    if name.endswith(".meta") and file.head.startswith((b"\n", b"\x12", b"meta_info_def")):
        if target := _open(file, name.removesuffix(".meta")):
            return target
        raise MissingFileError(
            file.label,
            f"this is a TensorFlow graph, and its weights, {quoted(name[:-4] + 'index')} and the "
            "data files, are missing. Download or copy them into the same folder.",
        )
    if name in SAVED_MODELS and file.head.startswith((b"\x08\x01\x12", b"saved_model", b"meta_")):
        if target := _open(file, VARIABLES.removesuffix(".index")):
            return target
        raise MissingFileError(
            file.label,
            f"this SavedModel has no {quoted(VARIABLES)}. Copy its variables folder beside it; if "
            "that is empty, the weights are frozen into the graph and only TensorFlow reads them.",
        )
    return None


def refuse_fragment(file: Input) -> None:
    """Raise if the file is a part of a checkpoint that cannot be read."""
    if shard := DATA_SHARD.fullmatch(posixpath.basename(file.name)):
        require_folder(file, "data shard")
        raise MissingFileError(
            file.label,
            f"this is a TensorFlow data shard, and its index {quoted(shard[1] + '.index')} is "
            "missing. Download or copy that file into the same folder.",
        )
    if _TABLE_START.match(file.head):
        raise unfinished(file)


def unfinished(file: Input) -> DamagedError:
    return DamagedError(
        file.label,
        f"this TensorFlow checkpoint file stops after {file.source.size:,} bytes, without its "
        f"footer. {CUT_SHORT}",
    )


def require_folder(file: Input, what: str) -> None:
    if type(file.folder) is Folder:
        raise MissingFileError(
            file.label,
            f"this is a TensorFlow {what}, which needs the files beside it. Open it by its path.",
        )


def _open(file: Input, prefix: str) -> Input | None:
    here = posixpath.dirname(file.name)
    path = posixpath.join(here, prefix)
    found = resolve(file.folder, path) or (path if file.folder.has(path) else None)
    return None if found is None else file.companion(found[len(here) :].lstrip("/"))


def _latest(file: Input) -> Input:
    require_folder(file, "checkpoint state file")
    found = _LATEST.findall(file.text("the checkpoint file").encode())
    if not found or not 2 < len(found[-1]) < _LONGEST_PATH:
        raise DamagedError(
            file.label,
            'it has no line model_checkpoint_path: "..." to name the latest checkpoint. Add one, '
            "or open a checkpoint by its prefix.",
        )
    written = found[-1][1:-1]
    path = _ESCAPE.sub(_unescape, written).decode(errors="replace")
    # People write Windows paths with single backslashes, which are not meant as escapes.
    for spelling in dict.fromkeys([path, written.decode()]):
        for prefix in _places(file, spelling):
            if target := _open(file, prefix):
                return target
    others = [n.removesuffix(".index") for n in file.folder.names() if n.endswith(".index")]
    raise MissingFileError(
        file.label,
        f"it names the checkpoint {quoted(path)}, whose .index file is missing from this folder. "
        + (f"Open one of {some(others)} instead." if others else "Copy its files here."),
    )


def _places(file: Input, path: str) -> list[str]:
    """Where in the folder to look, judging by the name alone."""
    path = path.replace("\\", "/")
    last = path.rpartition("/")[2]
    if re.match(r"/|[A-Za-z]:|\w+://", path):
        here = os.path.abspath(os.path.dirname(file.label)).replace("\\", "/").rstrip("/") + "/"
        places = [posixpath.normpath(path).removeprefix(here), last]
    elif ".." in path.split("/"):
        raise FormatError(
            file.label,
            f"it names the checkpoint {quoted(path)}, which is outside its folder. Open that "
            "checkpoint by its own path.",
        )
    else:  # early releases wrote paths from the working directory
        places = [posixpath.normpath(path), last]
    outside = re.compile(r"/|\w+:|\.\.?(/|$)|$")
    return [p for p in dict.fromkeys(places) if not outside.match(p) and "\0" not in p]


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if code[0] in b"01234567":
        return bytes([int(code, 8)])
    if len(code) == 1:
        return bytes([_LETTERS[code[0]]]) if code[0] in _LETTERS else match[0]
    number = int(code[1:], 16)
    return bytes([number]) if code.startswith(b"x") else chr(number).encode(errors="replace")

"""Saying what a file is, when no reader takes it."""

from __future__ import annotations

import re

from loadstone._errors import CUT_SHORT, DamagedError, FormatError, LoadstoneError
from loadstone._formats.reading import Input, decode_text
from loadstone._text import some

_LFS = "version https://git-lfs"
_OCDBT = b"\x0c\xdb\x3a\x2a"
_PACKED = {
    b"7z\xbc\xaf": "7-Zip",
    b"Rar!": "RAR",
}

OPEN_THE_SOURCE = "Open the checkpoint that it was made from."
PADDLE_EXPORT = (
    "a Paddle inference export",
    "Load it with paddle.jit.load, and save its state_dict() with paddle.save.",
)
_JOBLIB = (
    "a compressed dump of joblib before 0.10",
    "If you trust it, load it with joblib.load, and write the result with loadstone.save.",
)
_GRAPH = ("a TensorFlow GraphDef (a frozen graph)", OPEN_THE_SOURCE)
_LENGTH = rb"[\x80-\xff]{0,4}[\0-\x7f]"

# How a file starts; what it then is, and the remedy.
_SIGNATURES = {
    rb"....TFL3": ("a TensorFlow Lite (TFLite, LiteRT) model", OPEN_THE_SOURCE),
    rb"....(ET\d\d|FT\d\d)": ("an ExecuTorch program", OPEN_THE_SOURCE),
    rb"....PTMF": ("a PyTorch Mobile flatbuffer", OPEN_THE_SOURCE),
    rb"....ORTM": ("an ONNX Runtime (.ort) model", "Open the .onnx file that it was made from."),
    rb"[pf]trt": ("a TensorRT engine", OPEN_THE_SOURCE),
    rb"\x04\0\0\0\x01\0\0\0.\0\0\0(V \d|torch\.|nn\.)|\x03\0\0\0\x01\0\0\0..\0\0[\1-\5]\0\0\0": (
        "a Lua Torch (.t7) file",
        "Read it with the torchfile package, and write the arrays with loadstone.save.",
    ),
    rb"\x12\x01\0{14}": (
        "an MXNet parameter file",
        "Load it with mxnet.nd.load, and write the NumPy arrays with loadstone.save.",
    ),
    rb"MATLAB \d": (
        "a MATLAB file",
        "Load it with scipy.io.loadmat, and write the result with loadstone.save.",
    ),
    rb"ZF0x": _JOBLIB,
    rb"\0{16}.\0\0\0\x08.\x10": PADDLE_EXPORT,
    rb"\n" + _LENGTH + rb"\x08\0\x10\xff{9}\x01": PADDLE_EXPORT,
    rb'\s*\{\s*"base_code"\s*:\s*\{\s*"magic"\s*:\s*"pir"': PADDLE_EXPORT,
    rb"\n" + _LENGTH + rb"\n.[\w./-]+\x12.(Placeholder|Const|NoOp|Var)": _GRAPH,
}

# A record under the top folder of a zip.
_RECORDS = {
    ".data/extern_modules": (
        "a torch.package archive",
        "If you trust it, load it with PackageImporter, and save its state_dict().",
    ),
    "archive_format": (
        "a torch.export (.pt2) archive",
        "If you trust it, load it with torch.export.load, and save its state_dict.",
    ),
}

# Formats with no signature. The name is asked only once no reader has taken the content.
_SUFFIXES = {
    **dict.fromkeys((".pdmodel", ".pdiparams"), PADDLE_EXPORT),
    ".caffemodel": ("a Caffe model", "Convert it to ONNX, and open that."),
    ".mlmodel": ("a Core ML model", OPEN_THE_SOURCE),
    ".weights": ("a Darknet weights file", "Convert it to ONNX with its .cfg file, and open that."),
}


def explain(file: Input) -> LoadstoneError:
    if file.unpacked:
        return explain(file.unpacked)
    if not file.head:
        return DamagedError(file.label, "the file is empty. Download or copy it again.")
    if file.head.startswith(_OCDBT):
        return FormatError(file.label, "this is one file of an Orbax checkpoint. Open its folder.")
    if known := _unsupported(file):
        return refusal(file.label, *known)
    if cause := _text(file) or _container(file):
        return FormatError(file.label, cause)
    if len(file.head) < 16:
        return DamagedError(file.label, f"the file has only {len(file.head)} bytes. {CUT_SHORT}")
    if not any(file.head):
        return DamagedError(
            file.label, "the file starts with nothing but zeros. Download or copy it again."
        )
    for suffix, known in _SUFFIXES.items():
        if file.name.lower().endswith(suffix):
            return refusal(file.label, *known)
    return FormatError(
        file.label,
        f"this is not a checkpoint in any format that loadstone reads (it starts with the bytes "
        f"{file.head[:8].hex(' ')}). Check that it is the weights file, and complete.",
    )


def refuse_pointer(file: Input) -> Input:
    """A companion of raw values, unless a clone without Git LFS left a pointer in its place."""
    if file.source.size < 512 and file.head.startswith(_LFS.encode()):
        raise explain(file)
    return file


def is_weights(file: Input) -> bool:
    """Whether a file that no reader takes is known to hold weights, or to stand for some."""
    named = file.name.lower().endswith(tuple(_SUFFIXES))
    return named or file.head.startswith(_LFS.encode()) or _unsupported(file) is not None


def is_text(file: Input) -> bool:
    return _text(file) is not None


def refusal(label: str, what: str, remedy: str) -> FormatError:
    return FormatError(label, f"this is {what}, which loadstone does not read. {remedy}")


def _unsupported(file: Input) -> tuple[str, str] | None:
    for signature, known in _SIGNATURES.items():
        if re.match(signature, file.head, re.DOTALL):
            return known
    for path in file.archive.entries if file.archive else ():
        if found := _RECORDS.get(path.partition("/")[2]):
            return found
    return None


def _text(file: Input) -> str | None:
    text = decode_text(file.head).strip()
    if text.startswith(_LFS):
        size = re.search(r"^size (\d{1,18})\s*$", text, re.MULTILINE)
        what = f"a file of {int(size[1]):,} bytes" if size else "the real file"
        return f"this is a Git LFS pointer to {what}, not the weights. Run `git lfs pull`."
    if re.match(r"<(!doctype|html|head|body|!--|\?xml|meta|script)", text, re.IGNORECASE):
        return (
            "this is a web page (HTML), not a checkpoint. Download the file itself from its direct "
            "link, signing in first if the site asks for that."
        )
    if text and "\ufffd" not in text[:-1] and "".join(text.split()).isprintable():
        return (
            f"this is a text file, not a checkpoint (it starts with {text[:40]!r}). Name the "
            "weights file, or the folder that holds it."
        )
    return None


def _container(file: Input) -> str | None:
    for magic, kind in _PACKED.items():
        if file.head.startswith(magic):
            return f"this is a {kind} archive. Unpack it and open what is inside."
    if file.head[257:262] == b"ustar":
        return "this is a tar archive, not a checkpoint. Unpack it and open what is inside."
    if file.archive is not None:
        return (
            f"this is a zip archive of {some(file.archive.entries, 4) or 'nothing'}, not a "
            "checkpoint. Unpack it and open what is inside."
        )
    return None

"""Opening a checkpoint."""

from __future__ import annotations

from loadstone._errors import UsageError
from loadstone._limits import DEFAULT_LIMITS, Limits
from loadstone._models.checkpoint import Checkpoint
from loadstone._models.opening import SourceLike, open_model
from loadstone._transforms.steps import Adapters, effective_weights


def open(
    source: SourceLike,
    mode: str = "r",
    *,
    verify: bool = True,
    limits: Limits | None = None,
    dequantize: bool = False,
    lora: Adapters = None,
) -> Checkpoint:
    """Read a checkpoint's index, and none of its tensor data.

    Args:
        source: A file, a folder, a shard index, a URL, a seekable binary file object, bytes, or a
            mapping of tensors.
        mode: "r+" lets the tensors of local safetensors and npy files be assigned to, in place and
            not atomically.
        verify: Whether reads check every checksum that they cover.
        limits: What the files may ask for.
        dequantize: Read each quantised group as the one weight that it stands for.
        lora: An adapter to merge, or a list of adapters and `(adapter, scale)` pairs.

    Returns:
        The lazy tensors by name. Close it, or use it in a `with` block.

    Raises:
        FormatError: It is not a checkpoint, or is of a kind that is not supported.
        DamagedError: It is cut short, contradicts itself, or lacks a shard or a rank.
        LimitError: It is past one of the limits.
        MismatchError: An adapter does not fit.
        SourceError: It is not there, or cannot be read.

    Example:
        >>> with loadstone.open("model/") as checkpoint:
        ...     head = checkpoint["lm_head.weight"].read()
    """
    if mode not in ("r", "r+"):
        raise UsageError(f"the mode is 'r' or 'r+', not {mode!r}. Use create for a new file.")
    if mode == "r+":
        if dequantize or lora is not None:
            raise UsageError("mode='r+' edits what is stored, so it takes no dequantize or lora.")
        from loadstone._loading.edit import open_editable

        return Checkpoint(open_editable(source, verify, limits or DEFAULT_LIMITS))
    model = open_model(source, verify=verify, limits=limits)
    try:
        return Checkpoint(effective_weights(model, dequantize=dequantize, lora=lora))
    except BaseException:
        model.close()
        raise

"""What `save` and `convert` return."""

from __future__ import annotations

from dataclasses import dataclass, field

from loadstone._reports import Report


@dataclass(frozen=True, kw_only=True, repr=False)
class WriteReport(Report):
    """What `save` or `convert` wrote, or would write in a dry run."""

    target: str
    """The file or folder, as it was named."""
    format: str
    """Such as "safetensors", "torch-zip" or "gguf"."""
    files: tuple[str, ...]
    """The paths of the weights, then of their index if they have one."""
    nbytes: int
    """The size of the stored tensors."""
    written: tuple[str, ...]
    """The names under which tensors are stored."""
    tied: dict[str, str]
    """From each further name of a tensor to the one under which it is stored."""
    expanded: dict[str, str]
    """From each quantized or sparse tensor, now dense, to the encoding that it had."""
    notes: tuple[str, ...]
    """Everything else that changed on the way, in sentences."""
    left_out: tuple[str, ...] = ()
    """The source's tensors and plain values that did not go along."""
    renamed: dict[str, str] = field(default_factory=dict)
    """From each new name to the one that it was made from, or to several joined by ' + '."""
    operations: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """From a name to what was done to its tensor, such as 'transpose (2, 3) to (3, 2)'."""
    copied: tuple[str, ...] = ()
    """The config and tokenizer files that went along."""
    files_left_out: tuple[str, ...] = ()
    """The other files and subfolders of the source folder, which no loader reads."""
    dry_run: bool = False
    """Whether nothing was written."""

"""The public Rule: which names it takes, and what it makes of their tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeGuard

from loadstone._dtypes import as_dtype
from loadstone._errors import MismatchError, UsageError
from loadstone._lazy import cached_property
from loadstone._tensors.combine import concatenate
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._transforms.cast import rule_casts
from loadstone._transforms.recipes.axes import Rearrangement
from loadstone._transforms.recipes.patterns import Pattern

STEPS = ("concatenate", "reshape", "transpose", "split")
"""The operations that move values, in the order in which they happen."""


@dataclass(frozen=True, repr=False)
class Rule:
    """One row of a `Recipe`. The arguments are the keys of a `[[rule]]` in a recipe file.

    The tensor whose name matches `source` gets the name `target`, and the further names in `tie`.
    On the way, in this order: several sources are joined along the axis `concatenate`; `reshape`
    is a shape, or a formula such as "in heads size -> (heads size) in"; `transpose` is True for a
    matrix, or the new order of the axes; the axis `split` is cut into one part for each target,
    equally or by `ratio`; and `dtype` casts. With `drop`, the tensor is left out instead.

    Args:
        source: A pattern for the names that the rule takes, or a list of patterns.
        target: The new name, which may use what the source captures; with `split`, a list.
        concatenate: The axis along which to join the sources.
        reshape: A shape, or a formula that names the axes.
        transpose: True for a matrix, or the new order of the axes.
        split: The axis to cut into one part for each target.
        ratio: The relative sizes of those parts.
        dtype: What to cast to. Like `--dtype`, it leaves counters and the parts of quantised
            weights alone, and makes no float of an integer.
        tie: Further names for the same tensor.
        drop: Leave the tensor out.

    Raises:
        UsageError: The arguments contradict one another, or a pattern is malformed.

    Example:
        >>> loadstone.Rule("layer_{n}/kernel", "layers.{n}.weight", transpose=True)
    """

    source: str | Sequence[str]
    target: str | Sequence[str] = ()
    _: KW_ONLY
    concatenate: int | None = None
    reshape: str | Sequence[int] | None = None
    transpose: bool | Sequence[int] = False
    split: int | None = None
    ratio: Sequence[int] | None = None
    dtype: Any = None
    tie: str | Sequence[str] = ()
    drop: bool = False

    def __post_init__(self) -> None:
        for key, value in self._given().items():
            if isinstance(value, list):
                value = tuple(value)
            if key == "dtype":
                value = as_dtype(value).name
            elif not _KINDS[key][0](value):
                raise UsageError(f"{key} takes {_KINDS[key][1]}, not {quoted(repr(value))[1:-1]}.")
            object.__setattr__(self, key, value)
        if fault := self._conflict() or self._stray_capture():
            raise UsageError(fault)
        _ = self._rearrangement

    def _given(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value is not field.default}

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in self._given().items())})"

    @cached_property
    def _sources(self) -> list[Pattern]:
        return _patterns(self.source)

    @cached_property
    def _targets(self) -> list[Pattern]:
        return _patterns(self.target) + _patterns(self.tie)

    @cached_property
    def _rearrangement(self) -> Rearrangement | None:
        return Rearrangement(self.reshape) if isinstance(self.reshape, str) else None

    def _conflict(self) -> str | None:
        targets = len(_patterns(self.target))
        if not self._sources:
            return "a rule needs a source."
        if self.drop:
            others = [key for key in self._given() if key not in ("source", "drop")]
            return f"a rule that drops takes no {others[0]}." if others else None
        if not targets:
            return "a rule needs a target, or drop = true."
        if self.concatenate is not None and len(self._sources) < 2:
            return "concatenate needs a list of two or more sources."
        if self.split is None and targets > 1:
            return "several targets need split = AXIS. For more names of one tensor, use tie."
        if self.split is not None and (targets < 2 or self.tie):
            return "split needs a list of two or more targets, and no tie."
        if self.ratio is not None and (self.split is None or len(self.ratio) != targets):
            return "ratio goes with split, and has one number for each target."
        return None

    def _stray_capture(self) -> str | None:
        for target in self._targets:
            if target.has_choices:
                return f"the target {quoted(target.text)} has choices. Write only {{name}} there."
        needy = self._targets + (self._sources if self.concatenate is not None else [])
        captured = set.intersection(*(source.names for source in self._sources))
        for pattern in needy:
            if missing := sorted(pattern.names - captured):
                source = next(s for s in self._sources if missing[0] not in s.names)
                what = "a * more" if missing[0].startswith("*") else f"{{{missing[0]}}}"
                return (
                    f"{quoted(pattern.text)} has {what} that the source {quoted(source.text)} "
                    "does not capture."
                )
        return None

    def _make(self, sources: Sequence[Tensor], *, spared: bool) -> list[tuple[Tensor, list[str]]]:
        """For each target and tie, its tensor and what was done. Raises MismatchError.

        What is `spared` is not cast.
        """
        tensor, steps = sources[0], []
        if self.concatenate is not None:
            tensor = concatenate(sources, self.concatenate)
            steps.append(f"concatenate on axis {self.concatenate} to {tensor.shape}")
        if self.reshape is not None:
            old, tensor = tensor.shape, self._reshaped(tensor)
            steps.append(f"reshape {old} to {tensor.shape}")
        if self.transpose is not False:
            axes = (1, 0) if self.transpose is True else self.transpose
            if len(axes) != tensor.ndim:
                raise MismatchError(f"transposing {len(axes)} axes does not fit {tensor.shape}")
            old, tensor = tensor.shape, tensor.transpose(axes)
            steps.append(f"transpose {old} to {tensor.shape}")
        if self.split is None:
            made = [(tensor, steps)] * len(self._targets)
        else:
            made = [(part, [*steps, step]) for part, step in self._parts(tensor, self.split)]
        if self.dtype is None or spared or not rule_casts(tensor, as_dtype(self.dtype)):
            return made
        return [(part.astype(self.dtype), [*done, f"cast to {self.dtype}"]) for part, done in made]

    def _reshaped(self, tensor: Tensor) -> Tensor:
        if self._rearrangement:
            return self._rearrangement(tensor)
        try:
            return tensor.reshape(self.reshape)
        except ValueError as error:
            raise MismatchError(str(error)) from None

    def _parts(self, tensor: Tensor, axis: int) -> list[tuple[Tensor, str]]:
        ratio = self.ratio or [1] * len(self._targets)
        if not -tensor.ndim <= axis < tensor.ndim or tensor.shape[axis] % sum(ratio):
            raise MismatchError(
                f"axis {axis} of {tensor.shape} does not split as {':'.join(map(str, ratio))}"
            )
        unit, lead = tensor.shape[axis] // sum(ratio), [slice(None)] * (axis % tensor.ndim)
        cuts = [unit * reached for reached in itertools.accumulate(ratio, initial=0)]
        return [
            (tensor[(*lead, slice(start, stop))], f"take {start}:{stop} of axis {axis}")
            for start, stop in itertools.pairwise(cuts)
        ]


def _patterns(texts: str | Sequence[str]) -> list[Pattern]:
    return [Pattern(text) for text in ([texts] if isinstance(texts, str) else texts)]


def _are_names(value: Any) -> bool:
    names = value if isinstance(value, tuple) else (value,)
    return all(isinstance(name, str) and name for name in names)


def _are_integers(value: Any) -> TypeGuard[tuple[int, ...]]:
    return isinstance(value, tuple) and all(type(item) is int for item in value)


def _is_order(value: Any) -> bool:
    if not _are_integers(value):
        return value is True
    axes = sorted(axis + len(value) if axis < 0 else axis for axis in value)
    return axes == list(range(len(value)))


def _is_shape(value: Any) -> bool:
    if not _are_integers(value):
        return isinstance(value, str)
    return min(value, default=0) >= -1 and value.count(-1) < 2


_NAMES = _are_names, "a pattern or a list of patterns"
_AXIS = lambda value: type(value) is int, "the number of an axis"
_KINDS = {
    **{"source": _NAMES, "target": _NAMES, "tie": _NAMES, "concatenate": _AXIS, "split": _AXIS},
    "reshape": (_is_shape, "a formula such as 'a b c -> (a b) c', or sizes with at most one -1"),
    "transpose": (_is_order, "true, or a list that has each axis once, such as [2, 0, 1]"),
    "ratio": (lambda v: _are_integers(v) and min(v, default=0) > 0, "a list of positive integers"),
    "drop": (lambda value: value is True, "true or false"),
}

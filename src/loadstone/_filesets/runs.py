"""The folder of a training run, which stands for its latest finished step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from loadstone._errors import DamagedError, MissingPartError
from loadstone._filesets.hub_names import parse_shard
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import holds
from loadstone._filesets.sharded import names as sharded
from loadstone._storage.sinks import owners
from loadstone._text import quoted

_DEEPSPEED_TRACKER = "latest"
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"  # verl writes one too
_LONGEST_TRACKER = 1024  # bytes; a longer file of that name is something else
_LIGHTNING_LAST = "last.ckpt"
_LIGHTNING_LOGS = re.compile(r"lightning_logs|version_[0-9]+")

_NUMBER = r"(?P<number>[0-9]{1,18})"
_STEP_FILES = (
    re.compile(rf"(?P<family>step)-{_NUMBER}\.safetensors"),  # loadstone's Checkpointer
    # Lightning. With DeepSpeed or FSDP, these are folders.
    re.compile(rf"(?:.*[-_])?(?P<family>step=){_NUMBER}(?:[-_].*)?\.ckpt"),
)
_STEP_FOLDER = re.compile(rf"(?P<family>checkpoint|ckpt|(global_)?step|iter|epoch)[-_]?{_NUMBER}")
_ORBAX_STEP = re.compile(rf"(?P<family>(\w+_)?){_NUMBER}")
_ORBAX_STEP_FILE, _ORBAX_COMMIT = "_CHECKPOINT_METADATA", "commit_success.txt"
_TRAINER_STATE = "trainer_state.json"  # written after the weights

# Where a step keeps its model, or a project its steps: accelerate, verl, SkyRL, NeMo, Lightning.
_INNER_FOLDERS = ("pytorch_model_fsdp_0", "actor", "policy", "dist_ckpt", "weights", "checkpoints")
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|tar|ptl|jit|torchscript|ckpt|pkl|pickle|gguf|np[yz]|pdparams"
    r"|keras|h5|hdf5|msgpack|flax|onnx|index|pb)$",
    re.IGNORECASE,
)
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|data"
    r"|dl_state_dict|custom_checkpoint|latest_train_state)(_\d+)?\.\w+"
)


class Step(NamedTuple):
    number: int
    name: str
    """Of the file or the folder, directly inside the run's."""


def steps(listing: Listing) -> list[Step]:
    """The finished steps of a run, earliest first; none if this is not a run's folder."""
    found = list(_finished(listing, _numbered(listing)))[::-1]
    tracked = _tracked(listing)
    for place, step in enumerate(found):
        if step.name == tracked:  # the tracker is written last, so later steps are unfinished
            return found[: place + 1]
    return found


def steps_below(listing: Listing) -> list[Step]:
    """As `steps`, but also in a project's inner folder, and by any one numbered name."""
    if found := steps(listing):
        return found
    logs = list(filter(_LIGHTNING_LOGS.fullmatch, listing.names))
    inner = _inner_folder(listing) or (logs[0] if len(logs) == 1 else None)
    if inner and (folder := listing.child(inner)):
        return [Step(number, f"{inner}/{name}") for number, name in steps_below(folder)]
    families: dict[str, list[Step]] = {}
    for name in filter(_WEIGHTS.search, listing.names):
        is_part = parse_shard(name) or "rank" in name or _TRAINING_STATE.fullmatch(name)
        if (number := re.search(_NUMBER, name)) and not is_part:
            families.setdefault(re.sub(r"[0-9.]+", "", name), []).append(Step(int(number[0]), name))
    (family,) = families.values() if len(families) == 1 else [[]]
    return sorted(family) if len({step.number for step in family}) == len(family) else []


def latest_step(listing: Listing) -> Listing | None:
    """The folder of the latest finished step, or None if this is not a run's folder."""
    if name := _tracked(listing):
        return _follow_tracker(listing, name)
    name = _latest(listing) or _inner_folder(listing)
    return listing.child(name) if name else None


def latest_file(listing: Listing) -> str | None:
    """The file of the latest step, in a run whose steps are single files."""
    name = _latest(listing)
    return name if name and listing.has(name) else None


def _tracked(listing: Listing) -> str | None:
    """The step that the folder's tracker file names."""
    if tag := _read_tracker(listing, _DEEPSPEED_TRACKER):
        return tag
    text = _read_tracker(listing, _MEGATRON_TRACKER)
    if text is None or text == "release":
        return text
    if not re.fullmatch(_NUMBER, text):
        raise DamagedError(
            listing.folder.describe(_MEGATRON_TRACKER),
            f"it holds {quoted(text, 40)}, not a number. Correct it, or name a step's folder.",
        )
    verl = f"global_step_{int(text)}"
    is_verl = any(name.startswith("global_step_") for name in listing.names)
    return verl if is_verl else f"iter_{int(text):07}"


def _read_tracker(listing: Listing, name: str) -> str | None:
    if not holds(listing, name):
        return None
    file = listing.open(name)
    if file.source.size > _LONGEST_TRACKER:
        return None
    text = file.text("it").strip()
    return text if text and text.isprintable() else None


def _follow_tracker(listing: Listing, name: str) -> Listing | None:
    parts = re.split(r"[/\\]", name.rstrip("/"))
    is_inside = not {"", ".", ".."} & set(parts) and not re.match(r"[A-Za-z]:", name)
    if is_inside and (step := listing.child("/".join(parts))):
        return step
    if _other_weights(listing, []):  # the steps were consolidated, and then deleted
        return None
    raise MissingPartError(
        listing.label,
        f"its tracker file says that the latest step is {quoted(name)}, but it has no such "
        "folder. Copy that folder in, or name the folder of another step.",
    )


def _numbered(listing: Listing) -> list[Step]:
    """The names that may be steps, in order. Those of several runs are no one run's."""
    for patterns in ((*_STEP_FILES, _STEP_FOLDER), (_ORBAX_STEP,)):
        matches = [
            match for name in listing.names for p in patterns if (match := p.fullmatch(name))
        ]
        found = sorted(Step(int(match["number"]), match[0]) for match in matches)
        if found:
            is_one_run = len({match["family"] for match in matches}) == 1
            return found if is_one_run and len({s.number for s in found}) == len(found) else []
    return []


def _latest(listing: Listing) -> str | None:
    found = _numbered(listing)
    if not found or _other_weights(listing, found):
        return None
    if _LIGHTNING_LAST in listing.names:
        return _LIGHTNING_LAST
    return next((step.name for step in _finished(listing, found)), None)


def _other_weights(listing: Listing, found: list[Step]) -> bool:
    """Whether the folder has a model of its own, which its steps must not hide."""
    known = {step.name for step in found}
    if any(name.endswith(".ckpt") for name in known):
        known.add(_LIGHTNING_LAST)
    return any(
        _WEIGHTS.search(name) and not _TRAINING_STATE.fullmatch(name)
        for name in listing.names
        if name not in known and not name.startswith(".")
    )


def _finished(listing: Listing, found: list[Step]) -> Iterator[Step]:
    """Latest first, looking into no more folders than the caller waits for."""
    for place in reversed(range(len(found))):
        step = found[place]
        folder = listing.child(step.name)
        if folder is None:
            if any(pattern.fullmatch(step.name) for pattern in _STEP_FILES):
                yield step  # a file is renamed into place when it is whole
        elif _is_finished(folder, step.name):
            lacks_state = step.name.startswith("checkpoint-") and _TRAINER_STATE not in folder.names
            if not (
                lacks_state and place and listing.has(f"{found[place - 1].name}/{_TRAINER_STATE}")
            ):
                yield step


def _is_finished(step: Listing, name: str) -> bool:
    names = step.names
    if _ORBAX_STEP_FILE in names:
        return not is_uncommitted(step)
    if not any(pattern.fullmatch(name) for pattern in (*_STEP_FILES, _STEP_FOLDER)):
        return _is_older_orbax_step(step)
    if sharded.UNFINISHED in names or all(file.startswith(owners.PREFIX) for file in names):
        return step.has(sharded.INDEX)
    if any(file.endswith(".distcp") for file in names):
        return step.has(".metadata") or "__0.metadata" in names
    inner = _inner_folder(step)
    folder = step.child(inner) if inner else None
    return _is_finished(folder, name) if folder else bool(names)


def _is_older_orbax_step(step: Listing) -> bool:
    return any(step.has(f"{item}_METADATA") for item in ("", "default/", "state/", "params/"))


def is_uncommitted(step: Listing) -> bool:
    """Whether Orbax began to write this folder in place, as in a bucket, and did not finish."""
    if not holds(step, _ORBAX_STEP_FILE) or holds(step, _ORBAX_COMMIT):
        return False
    about = step.json(_ORBAX_STEP_FILE)
    return isinstance(about, dict) and about.get("commit_timestamp_nsecs", 0) is None


def _inner_folder(listing: Listing) -> str | None:
    if "pytorch_model_fsdp_1" in listing.names or _other_weights(listing, []):
        return None
    return next((name for name in _INNER_FOLDERS if name in listing.names), None)

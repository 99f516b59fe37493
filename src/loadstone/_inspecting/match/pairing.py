"""Pairing two checkpoints: by value where that tells, and else by name."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from loadstone._inspecting.diff.tensors import compare_tensors
from loadstone._inspecting.layers import is_training_state
from loadstone._inspecting.match.by_name import NameMatcher
from loadstone._inspecting.match.by_value import ValueMatcher
from loadstone._inspecting.match.names import likeness
from loadstone._inspecting.match.pairs import Pair
from loadstone._inspecting.match.samples import Sampler, Tolerance
from loadstone._models.ties import stored_name
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted
from loadstone._trees.ties import same_tensors

Tensors = Mapping[str, Tensor]

_SAME_MODEL = 0.25  # the share of the reference that must be found by value, for values to count
_FEWEST_TELLING = 4  # values in a tensor, for being equal to be no coincidence


class Pairing:
    def __init__(self, source: Tensors, reference: Tensors, hints: Mapping[str, str]) -> None:
        self.source, self.reference, self.pairs = source, reference, list[Pair]()
        self._aliases = {stored_name(names): names for names in same_tensors(reference)}
        self._source_aliases = {stored_name(names): names for names in same_tensors(source)}
        self.free_sources = dict.fromkeys(self._source_aliases)
        self.free_targets = dict.fromkeys(self._aliases)
        self._names = NameMatcher(source, reference, hints)
        self._values = ValueMatcher(
            Sampler({name: source[name] for name in self.free_sources}),
            Sampler({name: reference[name] for name in self.free_targets}),
        )

    def run(self, progress: bool) -> None:
        equals = self._by_value()
        side = self._values.reference
        telling = {
            n
            for n in side.sampler.names
            if n not in side.constant and side.size(n) >= _FEWEST_TELLING
        }
        found = telling - self.free_targets.keys() | telling & equals.keys()
        if is_same_model := len(found) > _SAME_MODEL * len(telling):
            self._among_equals(equals)
        else:  # what is equal between a trained model and a fresh one is so by chance
            for pair in [pair for pair in self.pairs if telling.isdisjoint(pair.targets)]:
                self._undo(pair)
        wants_state = any(map(is_training_state, self.free_targets))
        weights = [name for name in self.free_sources if wants_state or not is_training_state(name)]
        targets = [name for name in self.free_targets if not (is_same_model and name in equals)]
        for pair in list(self._names.pairs(weights, targets)):
            if is_same_model:
                pair.doubt = (
                    f"{quoted(pair.sources[0])} fits its shape and name, but holds other values"
                )
            self._take(pair)
        self._names.choose_layouts(self.pairs)
        self._verify(progress)
        self._tie(equals if is_same_model else {})

    def _take(self, pair: Pair) -> None:
        self.pairs.append(pair)
        for name in pair.sources:
            del self.free_sources[name]
        for name in pair.targets:
            del self.free_targets[name]

    def _undo(self, pair: Pair) -> None:
        self.pairs = [other for other in self.pairs if other is not pair]
        self.free_sources |= dict.fromkeys(pair.sources)
        self.free_targets |= dict.fromkeys(pair.targets)

    def _by_value(self) -> dict[str, list[Pair]]:
        """Returns, for each target that is left, the sources that equal it."""
        closest = {
            name: self._values.closest(name) for name in self._values.reference.sampler.names
        }
        wanted: dict[str, list[Pair]] = {}
        for pair in (pairs[0] for pairs in closest.values() if len(pairs) == 1):
            wanted.setdefault(pair.sources[0], []).append(pair)
        for source, pairs in wanted.items():
            self._take(max(pairs, key=lambda pair: likeness(source, pair.targets[0])))
        equals = {
            name: pairs for name, pairs in closest.items() if pairs and name in self.free_targets
        }
        sources = {name for name in self.free_sources if not is_training_state(name)}
        for pair in list(self._values.fused(sources, self.free_targets.keys() - equals.keys())):
            self._take(pair)
        return equals

    def _among_equals(self, equals: dict[str, list[Pair]]) -> None:
        """Names choose among tensors with the same values, such as biases that are all zeros."""
        ours, theirs = self._values.source, self._values.reference
        groups: dict[Hashable, list[str]] = {}
        for target in [name for name in self.free_targets if name in theirs.keys]:
            if target in equals and not any(
                pair.sources[0] in self.free_sources for pair in equals[target]
            ):
                continue  # it is a tie, and a near copy must not take its place
            key = theirs.size(target), frozenset(theirs.keys[target])
            groups.setdefault(key, []).append(target)
        for targets in groups.values():
            size, keys = theirs.size(targets[0]), theirs.keys[targets[0]]
            alike = dict.fromkeys(n for key in keys for n in ours.by_corners.get((size, key), ()))
            sources = [name for name in alike if name in self.free_sources]
            sources = [name for name in sources if not is_training_state(name)] or sources
            for pair in list(self._names.pairs(sources, targets)):
                known = [p for p in equals.get(pair.targets[0], ()) if p.sources == pair.sources]
                if known:
                    pair.arrangement, pair.others = known[0].arrangement, known[0].others
                pair.by_value = True
                self._take(pair)

    def _verify(self, progress: bool) -> None:
        """Compare in full what samples have paired. Sparse tensors can fool those."""
        pending = [pair for pair in self.pairs if pair.by_value]
        while pending:
            groups: dict[Tolerance, dict[str, tuple[Tensor, Tensor]]] = {}
            for pair in pending:
                for name, made in zip(
                    pair.targets, pair.made(self.source, self.reference), strict=True
                ):
                    wanted = dtype_of(self.reference[name])
                    groups.setdefault(Tolerance.between(dtype_of(made), wanted), {})[name] = (
                        made,
                        self.reference[name],
                    )
                    if dtype_of(made) is not wanted and (dtype_of(made).kind == "f") == (
                        wanted.kind == "f"
                    ):
                        pair.dtype = wanted.name
            wrong = {
                name
                for tolerance, pairs in groups.items()
                for name, entry in compare_tensors(pairs, *tolerance, progress).items()
                if entry.mismatched
            }
            failed, pending = [pair for pair in pending if not wrong.isdisjoint(pair.targets)], []
            for pair in failed:
                if pair.others:
                    pair.arrangement = pair.others.pop(0)
                    pending.append(pair)
                else:
                    pair.doubt = f"{quoted(pair.sources[0])} has only some of its values"

    def _tie(self, equals: dict[str, list[Pair]]) -> None:
        """Give each pair the further names of its tensor in the reference."""
        whole = {pair.sources: pair for pair in self.pairs if len(pair.targets) == 1}
        for target in [name for name in self.free_targets if name in equals]:
            for equal in equals[target]:
                if (pair := whole.get(equal.sources)) and pair.arrangement == equal.arrangement:
                    pair.ties += self._aliases[target]
                    del self.free_targets[target]
                    break
        for pair in whole.values():
            pair.ties += [
                name for name in self._aliases[pair.targets[0]] if name != pair.targets[0]
            ]

    def unmade(self) -> list[str]:
        """The names of the reference that no pair makes."""
        made = {name for pair in self.pairs for name in (*pair.targets, *pair.ties)}
        return [name for name in self.reference if name not in made]

    def unused(self) -> tuple[list[str], list[str]]:
        """The names of the source that no pair takes: tensors, and further names of taken ones."""
        taken = {name for pair in self.pairs for name in pair.sources}
        identities = {node_of(self.source[name]).identity() for name in taken}
        left = [name for name in self.source if name not in taken]
        is_alias = [node_of(self.source[name]).identity() in identities for name in left]
        return (
            [name for name, alias in zip(left, is_alias, strict=True) if not alias],
            [name for name, alias in zip(left, is_alias, strict=True) if alias],
        )

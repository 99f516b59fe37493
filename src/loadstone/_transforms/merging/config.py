"""A merge's configuration, read and checked."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from loadstone._dtypes import DType, as_dtype
from loadstone._errors import LoadstoneError
from loadstone._formats.reading import Input
from loadstone._formats.yaml_text import parse_yaml
from loadstone._limits import Limits, LimitUsage
from loadstone._storage.locate import label_of, locate
from loadstone._text import quoted, suggestion
from loadstone._transforms.merging.methods import METHODS
from loadstone._transforms.merging.methods.base import Method
from loadstone._transforms.merging.parameters import Parameter, Place, Settings, parse_settings
from loadstone._transforms.merging.references import Reference, parse_reference

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]

_SEEDS = ("seed", "random_seed")
_KEYS = (
    *("merge_method", "models", "slices", "base_model", "parameters", "dtype", "out_dtype"),
    *("tokenizer_source", "tokenizer", *_SEEDS),
)
# It only chooses how mergekit holds a mask in memory.
_WITHOUT_EFFECT = {"int8_mask": Parameter(False)}


class Source(NamedTuple):
    model: Reference
    layers: range | None
    """None for the whole model."""
    settings: Settings


class Slice(NamedTuple):
    sources: list[Source]
    base: Reference | None
    settings: Settings


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    place: Place
    method: Method
    slices: list[Slice]
    base: Reference | None
    settings: Settings
    dtype: DType | None
    out_dtype: DType | None
    tokenizer: Reference | None
    seed: int

    @property
    def is_sliced(self) -> bool:
        return self.slices[0].sources[0].layers is not None

    def references(self) -> list[Reference]:
        """Each model once, the base first."""
        merged = [source.model for part in self.slices for source in part.sources]
        return list(dict.fromkeys(filter(None, [self.base, *merged, self.tokenizer])))


def read_config(config: ConfigLike, limits: Limits) -> MergeConfig:
    if isinstance(config, Mapping):
        return _Parser(Place(None), None).parse(config)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"a merge is a YAML file's path or a mapping, not {type(config).__name__}")
    place = Place(label_of(config))
    folder, name, _ = locate(config)
    with contextlib.closing(folder):
        if not name:
            raise place.error("this is a folder. Name a YAML file, or two models or more.")
        with contextlib.closing(folder.open(name)) as root:
            values = parse_yaml(Input(root, name, folder, LimitUsage(limits), []))
    return _Parser(place, os.path.dirname(config)).parse(values)


class _Parser:
    def __init__(self, place: Place, home: str | None) -> None:
        self._top, self._home = place, home

    def parse(self, values: Any) -> MergeConfig:
        top = self._top
        fields = top.table(values, _KEYS)
        self._method = method = self._find_method(fields.get("merge_method"))
        base = self._reference(top, fields, "base_model")
        if ("models" in fields) == ("slices" in fields):
            raise top.error("a merge has either 'models' or 'slices'. Give it one of them.")
        if "models" in fields:
            slices = [self._whole_models(top.at("models"), fields["models"], base)]
        else:
            slices = [self._slice(*item, base) for item in top.at("slices").items(fields["slices"])]
        for part in slices:
            others = sum(source.model != part.base for source in part.sources)
            if problem := method.refuses(len(part.sources) - others, others):
                raise top.error(f"{method.name} {problem}.")
        shared = fields.get("parameters", {})
        seeds = [fields[key] for key in _SEEDS if key in fields]
        if isinstance(shared, Mapping):
            seeds += [shared[key] for key in _SEEDS if key in shared]
            shared = {key: value for key, value in shared.items() if key not in _SEEDS}
        if len(seeds) > 1:
            raise top.error("the seed is given twice. Keep one.")
        return MergeConfig(
            place=top,
            method=method,
            slices=slices,
            base=base,
            settings=self._settings(top, {"parameters": shared}),
            dtype=self._dtype(fields, "dtype"),
            out_dtype=self._dtype(fields, "out_dtype"),
            tokenizer=self._tokenizer(fields, base or slices[0].sources[0].model),
            seed=top.at("seed").whole_number(seeds[0]) if seeds else 0,
        )

    def _find_method(self, given: Any) -> Method:
        name = str(given).strip().lower()
        if name not in METHODS:
            hint = suggestion(name, METHODS) if given else ""
            what = f"loadstone has no method {quoted(str(given))}" if given else "it is missing"
            raise self._top.at("merge_method").error(f"{what}.{hint} It has {', '.join(METHODS)}.")
        return METHODS[name]

    def _reference(self, place: Place, fields: dict[str, Any], key: str) -> Reference | None:
        return parse_reference(place.at(key), fields[key], self._home) if key in fields else None

    def _settings(
        self, place: Place, fields: dict[str, Any], *, of_model: bool = False
    ) -> Settings:
        known = {**self._method.parameters, **_WITHOUT_EFFECT}
        place, given = place.at("parameters"), fields.get("parameters")
        for name in given if isinstance(given, Mapping) else ():
            if name not in known and any(name in other.parameters for other in METHODS.values()):
                raise place.error(f"{self._method.name} does not use {quoted(name)}. Remove it.")
            if of_model and name in self._method.parameters and not known[name].per_model:
                raise place.error(f"{quoted(name)} is of the whole merge. Move it to the top.")
        return parse_settings(place, given, known)

    def _source(self, place: Place, value: Any, *, has_range: bool) -> Source:
        if not has_range and isinstance(value, str | os.PathLike):
            value = {"model": value}
        fields = place.table(value, ["model", "parameters", *["layer_range"] * has_range])
        model = self._reference(place, fields, "model")
        if model is None:
            raise place.error("it has no 'model'. Check the indentation and the dashes.")
        layers = (
            _layer_range(place.at("layer_range"), fields.get("layer_range")) if has_range else None
        )
        return Source(model, layers, self._settings(place, fields, of_model=True))

    def _whole_models(self, place: Place, value: Any, base: Reference | None) -> Slice:
        sources = [self._source(*item, has_range=False) for item in place.items(value)]
        if base and all(source.model != base for source in sources):
            sources.append(Source(base, None, {}))
        return Slice(sources, base, {})

    def _slice(self, place: Place, value: Any, base: Reference | None) -> Slice:
        fields = place.table(value, ("sources", "base_model", "parameters"))
        items = place.at("sources").items(fields.get("sources"))
        sources = [self._source(*item, has_range=True) for item in items]
        if len({len(source.layers or ()) for source in sources}) > 1:
            raise place.error(
                "its sources have different numbers of layers. Make the ranges equal."
            )
        base = self._reference(place, fields, "base_model") or base
        return Slice(sources, base, self._settings(place, fields))

    def _dtype(self, fields: dict[str, Any], key: str) -> DType | None:
        if key not in fields:
            return None
        try:
            dtype = as_dtype(fields[key].strip() if isinstance(fields[key], str) else fields[key])
        except (LoadstoneError, TypeError) as error:
            raise self._top.at(key).error(str(error)) from None
        if dtype.kind != "f" or dtype.itemsize < 2:
            raise self._top.at(key).error(f"{dtype.name} would destroy the weights. Use bfloat16.")
        return dtype

    def _tokenizer(self, fields: dict[str, Any], base: Reference) -> Reference | None:
        place, source = self._top.at("tokenizer_source"), fields.get("tokenizer_source")
        if "tokenizer" in fields:
            if source is not None:
                raise place.error("'tokenizer' says the same. Keep one of them.")
            place = self._top.at("tokenizer")
            source = place.table(fields["tokenizer"], ["source"]).get("source", "union")
        if source is None:
            return None
        word = source.strip().lower() if isinstance(source, str) else None
        if word == "union":
            raise place.error("loadstone does not build a 'union'. Name 'base' or one model.")
        return base if word == "base" else parse_reference(place, source, self._home)


def _layer_range(place: Place, value: Any) -> range:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise place.error("give the first layer and the one after the last, as in [0, 32].")
    start, stop = map(place.whole_number, value)
    if not start < stop < 1 << 32:
        raise place.error(f"[{start}, {stop}] is no range of layers. The second is not included.")
    return range(start, stop)

"""From a model and a target to a plan: names, shards, ties, config and assets."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from loadstone._dtypes import DType
from loadstone._errors import MismatchError, UsageError
from loadstone._filesets import hub_names
from loadstone._filesets.hub_names import ADAPTER_CONFIG, MODULES, PIPELINE_INDEX, Loader
from loadstone._formats.hashes import own_hashes
from loadstone._formats.writing import Document
from loadstone._models import components, ties
from loadstone._models.assets import Assets, render_json
from loadstone._models.model import Model
from loadstone._saving import metadata, outdated
from loadstone._saving.documents import make_document
from loadstone._saving.plan import Plan
from loadstone._saving.report import WriteReport
from loadstone._saving.targets import GGUF, Target
from loadstone._storage.folders import Folder
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._text import quoted, some
from loadstone._transforms.true_config import readable_config, with_true_config
from loadstone._trees.plain import Notes


@dataclass(frozen=True, kw_only=True)
class Options:
    max_shard_size: int | None = None
    tied: str = "once"
    metadata: Mapping[str, str] | None = None
    """In the place of the model's own."""
    is_torch: bool = False
    """Whether the tensors are known to be PyTorch's, although the model does not tell."""
    dtype: DType | None = None
    """What the model was cast to. For GGUF, whose planner casts, what it is to be cast to."""
    quantize: str | None = None


@dataclass
class Planner:
    target: Target
    options: Options
    notes: Notes = field(default_factory=Notes)

    def __post_init__(self) -> None:
        self.plan = Plan(self.target, self.notes)
        self.documents: dict[str, Document] = {}
        """By what their tensors' names start with in the report."""
        self._files_left_out: list[str] = []

    def add(self, model: Model) -> WriteReport:
        """Plan every file, and say what writing them will do."""
        target = self.target
        if self.options.quantize is not None and target.suffix != GGUF:
            raise UsageError(target.label, "--quantize is for GGUF. End the name with .gguf.")
        for name in model.names_by_rank():
            self.notes.add("These differ from rank to rank, and one rank's were taken", name)
        with contextlib.closing(target.sink().folder()) as folder:
            if target.suffix == GGUF:
                model = self._add_gguf(model)
            elif target.is_folder:
                self._add_folder(model, folder)
            else:
                self._add_file(model, folder)
        return self._report(model)

    def _add_gguf(self, model: Model) -> Model:
        from loadstone._saving.gguf import plan_gguf

        options = self.options
        model, parts = plan_gguf(
            model,
            self.target.name,
            dtype=options.dtype,
            quantize=options.quantize,
            max_shard_size=options.max_shard_size,
            metadata=options.metadata,
        )
        self.plan.add_parts(self.target.name, parts)
        self.documents[""] = Document(model.tensors, model.tensors)
        self._take_notes(model)
        return model

    def _add_file(self, model: Model, folder: Folder) -> None:
        name = self.target.name
        if model.part_of and hub_names.loader_of_file(name) and not hub_names.parse_shard(name):
            raise _not_whole(model)
        if model.part_of and outdated.would_remove_source(model, folder, name):
            raise _not_whole(model)
        if not model.lists_components:
            for path, part in model.components.items():
                if part.tensors:
                    self.notes.add("Only a folder can hold these parts, which were left out", path)
        config = None
        if hub_names.loader_of_file(name) and outdated.is_source_folder(model, folder):
            model = self._with_true_config(model, "", copy=False)
            config = readable_config(model) or None
        self._add_weights(model, name, self.options.max_shard_size, config, "")
        self._set_aside(folder, outdated.preferred_weights(model, folder, name))

    def _add_folder(self, model: Model, folder: Folder) -> None:
        if model.part_of:
            raise _not_whole(model)
        own, parts = components.split(model)
        if model.lists_components:
            model, parts = self._with_components_that_remain(model, list(own), parts)
        if not model.lists_components and not model.assets.has(model.config_name):
            model = _with_config_of(model, folder)
        self._add_subfolder(model.holding({}) if model.lists_components else model, "", folder)
        for path, part in parts.items():
            self._add_subfolder(part, f"{path}/", folder)
        others = model.assets.others([*model.components, *model.origin.files])
        self._files_left_out[:0] = others

    def _with_components_that_remain(
        self, model: Model, strays: list[str], parts: dict[str, Model]
    ) -> tuple[Model, dict[str, Model]]:
        """After transforms, a pipeline's names may no longer say where each tensor goes."""
        if not any(part.tensors for part in parts.values()):
            self.notes.add("No name starts with that of a component, so the result is one model")
            return replace(model, assets=Assets(), components={}, lists_components=False), {}
        if strays:
            raise MismatchError(
                model.label,
                f"{some(strays, 3)} would belong to none of its components, {some(parts)}. Keep "
                "the component at the start of each name, or write a single file.",
            )
        gone = [
            path for path in parts if model.components[path].tensors and not parts[path].tensors
        ]
        index = model.assets.json(PIPELINE_INDEX)
        if gone and index is None:
            raise MismatchError(
                model.label, f"nothing is left of the module {quoted(gone[0])}. Keep its tensors."
            )
        if gone and index is not None:
            index |= {path: [None, None] for path in gone}
            model = model.with_assets({PIPELINE_INDEX: render_json(index)})
            model = model.noting("These components were left out", gone)
        return model, {path: part for path, part in parts.items() if path not in gone}

    def _add_subfolder(self, model: Model, prefix: str, folder: Folder) -> None:
        model = self._with_true_config(model, prefix, copy=True)
        name = None
        if model.tensors or not (prefix or model.components):
            config = readable_config(model)
            loader = _loader(model, config)
            name = {".safetensors": loader.safetensors, ".bin": loader.torch}.get(
                self.target.suffix, self.target.name
            )
            size = self.options.max_shard_size
            if size is not None and not _takes_shards(model, loader, config, prefix):
                self.notes.add("Its loader takes no shards, so this is one file", prefix + name)
                size = None
            has_loader = model.assets.has(model.config_name) or loader is not hub_names.TRANSFORMERS
            self._add_weights(model, prefix + name, size, config if has_loader else None, prefix)
        self._take_notes(model)
        inner = folder.child(prefix.removesuffix("/")) if prefix else folder
        if inner is not None:
            old = outdated.stale_assets(model.assets.names(), inner)
            old += outdated.preferred_weights(model, inner, name) if name else []
            self._set_aside(folder, [prefix + file for file in old])
        if prefix:
            self._files_left_out += [prefix + n for n in model.assets.others(model.origin.files)]

    def _with_true_config(self, model: Model, prefix: str, *, copy: bool) -> Model:
        """Also plans the assets: all of them with `copy`, and else the config if it changed."""
        true = with_true_config(model, is_cast=self.options.dtype is not None)
        if copy:
            self.plan.assets |= {prefix + n: data for n, data in true.assets.contents().items()}
        elif true is not model and (data := true.assets.read(true.config_name)):
            self.plan.assets[prefix + true.config_name] = data
        return true

    def _add_weights(
        self,
        model: Model,
        name: str,
        max_shard_size: int | None,
        config: Mapping[str, object] | None,
        prefix: str,
    ) -> None:
        """With a config, the file is for a loader, which makes only the ties that it knows."""
        self._take_notes(model)
        options, writer = self.options, self.target.writer
        document = make_document(
            model,
            writer,
            self.notes,
            metadata=options.metadata,
            tied=options.tied,
            is_remade=_tie_test(config) if writer.format == "safetensors" else None,
        )
        document = replace(document, metadata=self._metadata(model, document, config is not None))
        self.documents[prefix.replace("/", ".") if prefix else ""] = self.plan.add_document(
            name, self._without_stale_hashes(model, document, max_shard_size), max_shard_size
        )

    def _metadata(
        self, model: Model, document: Document, for_loader: bool
    ) -> dict[str, str] | None:
        given = self.options.metadata
        if given is not None:
            return {"format": "pt", **given} if for_loader else dict(given)
        own = metadata.text_metadata(model)
        # accelerate and older transformers refuse metadata that does not name a framework.
        has_entry = bool(document.ties) or not document.is_flat
        is_torch = self.options.is_torch and (has_entry or self.target.is_folder)
        is_tied_state = bool(document.ties) and document.is_flat
        if for_loader or is_torch or is_tied_state or metadata.is_from_torch(model):
            own.setdefault("format", "pt")
        return own or None

    def _without_stale_hashes(
        self, model: Model, document: Document, max_shard_size: int | None
    ) -> Document:
        values, writer = document.metadata or {}, self.target.writer
        hashes = own_hashes(values) if self.options.metadata is None else []
        if not hashes or writer.format != "safetensors":
            return document
        layout = writer.plan(document)
        fits = max_shard_size is None or layout.size <= max_shard_size
        if fits and metadata.keeps_bytes(model, layout):
            return document
        for key in hashes:
            self.notes.add("These hashes in the metadata would be stale, and were left out", key)
        return replace(document, metadata={k: v for k, v in values.items() if k not in hashes})

    def _set_aside(self, folder: Folder, names: list[str]) -> None:
        self.plan.outdated += names
        for name in names:
            self.notes.add("Loaders would take these older files, so they now end in .old", name)

    def _take_notes(self, model: Model) -> None:
        for change, name in model.history.notes:
            self.notes.add(change, name)

    def _report(self, model: Model) -> WriteReport:
        plan, history, documents = self.plan, model.history, self.documents.items()
        stored: dict[str, Tensor] = {}
        for prefix, document in documents:
            own = document.stored
            stored |= {prefix + name: tensor for name, tensor in own.items()} if prefix else own
        return WriteReport(
            target=self.target.label,
            format=next(iter(plan.parts.values())).writer.format,
            files=tuple(map(self.target.path, [*plan.parts, *plan.indexes])),
            nbytes=plan.nbytes,
            written=tuple(stored),
            tied={p + alias: p + name for p, doc in documents for alias, name in doc.ties.items()},
            expanded={
                name: tensor.encoding
                for name, tensor in stored.items()
                if tensor.encoding and dtype_of(tensor).name != "float4_e2m1fn"
                if self.target.suffix != GGUF
            },
            notes=self.notes.sentences(),
            left_out=history.left_out,
            renamed={name: " + ".join(olds) for name, olds in history.sources.items()},
            operations=dict(history.operations),
            copied=tuple(plan.assets),
            files_left_out=tuple(self._files_left_out),
        )


def _not_whole(model: Model) -> MismatchError:
    return MismatchError(
        model.label,
        f"this is only one part of {model.part_of}, and would pass for the whole model. Convert "
        "its folder instead, or write this part to a file with a name of its own.",
    )


def _with_config_of(model: Model, folder: Folder) -> Model:
    """Bare weights that go into a model's folder are that model's."""
    theirs = Assets(folder, model.limits)
    names = [hub_names.CONFIG, ADAPTER_CONFIG]
    if any("lora_" in name for name in model.tensors):
        names.reverse()
    name = next(filter(theirs.has, names), None)
    if name is None or model.assets.names() or model.stored_config is not None:
        return model
    return replace(model, config_name=name).with_assets({name: theirs.read(name)})


def _loader(model: Model, config: Mapping[str, object]) -> Loader:
    if model.config_name == ADAPTER_CONFIG:
        return hub_names.PEFT
    return hub_names.loader_of_config(config) or model.loader or hub_names.TRANSFORMERS


def _takes_shards(model: Model, loader: Loader, config: Mapping[str, object], prefix: str) -> bool:
    if hub_names.loader_of_config(config) is not None:
        return loader.shards
    is_timm = "architecture" in config
    is_module = bool(prefix) or model.assets.has(MODULES)  # of sentence-transformers' own
    return loader.shards and not is_timm and not is_module


def _tie_test(config: Mapping[str, object] | None) -> Callable[[str, str], bool] | None:
    if not config:
        return None
    return lambda alias, stored: ties.is_remade(alias, stored, config)

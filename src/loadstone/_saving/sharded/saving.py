"""`save`, for a state that holds sharded tensors."""

from __future__ import annotations

from dataclasses import replace

from loadstone._errors import UsageError
from loadstone._frameworks.jobs import current_job
from loadstone._models.model import Model
from loadstone._saving.documents import make_document
from loadstone._saving.planning import Options
from loadstone._saving.report import WriteReport
from loadstone._saving.sharded.exchange import Exchange
from loadstone._saving.sharded.writing import JointSave
from loadstone._saving.targets import Target
from loadstone._trees.plain import Notes


def exchange_for(label: str) -> Exchange:
    job = current_job()
    if job is None:
        raise UsageError(
            label, "the state is sharded, but its job has ended. Save before you shut that down."
        )
    return Exchange(job, label)


def save_sharded(model: Model, target: Target, options: Options, notes: Notes) -> WriteReport:
    if not target.is_folder or target.suffix != ".safetensors" or options.max_shard_size:
        raise UsageError(
            target.label,
            "the state is sharded over ranks, so it is saved as a folder with a file for each. "
            "Name a folder, with no format or shard size, and convert that afterwards.",
        )
    exchange = exchange_for(target.label)
    metadata = options.metadata or ({"format": "pt"} if options.is_torch else None)
    with exchange.telling_failure():
        document = make_document(model, target.writer, notes, metadata=metadata, tied=options.tied)
    return replace(JointSave(exchange, document, target).run(), notes=notes.sentences())

"""Writing .npz: flat names, and NumPy's own dtypes."""

from __future__ import annotations

from loadstone._dtypes import DType
from loadstone._errors import MismatchError
from loadstone._formats.numpy import SUFFIX, header
from loadstone._formats.writing import Document, Layout, Writer, note_lost_metadata
from loadstone._formats.zip_layout import Member, lay_out
from loadstone._tensors.tensor import node_of
from loadstone._text import quoted
from loadstone._trees.plain import Notes


class _Writer(Writer):
    format = "npz"
    keeps_ties = nests = False

    def refuses(self, dtype: DType, shape: tuple[int, ...]) -> str | None:
        # np.save takes bfloat16 and the like, but np.load gives back bytes of no type.
        return None if dtype.builtin else dtype.name

    def adapt(self, document: Document, notes: Notes) -> Document:
        note_lost_metadata(document, notes)
        return document

    def plan(self, document: Document) -> Layout:
        members = []
        for name, tensor in document.tensors.items():
            if name + SUFFIX in document.tensors:
                raise MismatchError(
                    f"NumPy would read {quoted(name)} when asked for {quoted(name + SUFFIX)}. "
                    "Rename one of the two."
                )
            node = node_of(tensor)
            members.append(Member(name + SUFFIX, header.render(node.dtype, node.shape), name, node))
        return lay_out(members)


WRITER = _Writer()

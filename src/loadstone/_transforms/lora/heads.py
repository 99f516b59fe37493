"""The two ends of a language model: ties, the vocabulary, a new head, and a config to match."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone._errors import MismatchError
from loadstone._lazy import cached_property
from loadstone._models.comparing import same_bits
from loadstone._models.model import Model
from loadstone._models.ties import TIE_KEY, says_tied
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.ties import tied_names

_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|word_embeddings|wte|embed_in|tok_embeddings|token_embedding|shared)"
    r"\.weight$"
)
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|output_projection|vocab_projector|(predictions|lm_head)\.decoder"
    r"|predictions|^proj_out|^output)\.(weight|bias)$"
)
_HEAD_NAMES = {"gpt_neox": "embed_out.weight", "biogpt": "output_projection.weight"}
_WITH_HEAD = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MaskedLM", "PreTraining")
_CLASSIFIER = re.compile(r"(^|\.)(score|classifier(\.out_proj)?|qa_outputs)\.(weight|bias)$")
_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
_USUAL_LABELS = 2


class Heads:
    """What the base has at its two ends. Its config is edited here as the adapters require."""

    def __init__(self, base: Model) -> None:
        self._base = base
        self.config: dict[str, Any] = (
            {} if base.lists_components else copy.deepcopy(base.config or {})
        )
        self._ends = {n: t for n, t in base.tensors.items() if is_embedding(n) or is_head(n)}
        self.embedding = self._embedding()
        heads = [name for name in self._ends if is_head(name) and name.endswith("weight")]
        self.head = heads[0] if len(heads) == 1 else None
        self._aliases = tied_names(self._ends)
        self.is_head_stored = bool(heads)

    @cached_property
    def is_tied(self) -> bool:
        """As transformers has it: the config says so, and the head is absent or the same."""
        said = "model_type" in self.config and says_tied(self.config)
        if self.embedding is None or not self.is_head_stored:
            return said and self.embedding is not None
        if any({self.head, self.embedding} <= set(names) for names in self._aliases):
            return True
        if not said or self.head is None:
            return False
        return same_bits([(self._ends[self.head], self._ends[self.embedding])])

    def _embedding(self) -> str | None:
        names = list(filter(is_embedding, self._ends))
        shared = [name for name in names if name.endswith("shared.weight")]
        return (shared or names)[0] if len(shared or names) == 1 else None

    def claim_head(self, name: str) -> str | None:
        """The base's name for a head that an adapter names, and that only a tie gives the base."""
        if not (is_head(name) and name.endswith(".weight") and self.is_tied):
            return None
        self.head = self.head or (self._head_name() if "lm_head.weight" in name else name)
        return self.head

    def _head_name(self) -> str:
        start = "language_model." if str(self.embedding).startswith("language_model.") else ""
        return start + _HEAD_NAMES.get(str(self.config.get("model_type")), "lm_head.weight")

    def sharing(self, name: str) -> list[str]:
        """Every name of the parameter that has this name in the loaded model."""
        names = {name, *(other for names in self._aliases if name in names for other in names)}
        if names & {self.head, self.embedding} and self.is_tied:
            names |= {other for other in (self.head, self.embedding) if other}
        return sorted(names)

    def has_head(self, task: str | None) -> bool:
        """Whether the merged model predicts tokens."""
        if task in (*_TASK_CLASSES, "FEATURE_EXTRACTION"):
            return False
        classes = str(self.config.get("architectures"))
        return self.head is not None or task == "CAUSAL_LM" or any(k in classes for k in _WITH_HEAD)

    def untie(self) -> str:
        """The head's name. The tuned model's head and embedding differ, so both must be stored."""
        classes = str(self.config.get("architectures"))
        if (
            self.config.get("is_encoder_decoder")
            or "MaskedLM" in classes
            or "PreTraining" in classes
        ):
            raise MismatchError(
                self._base.label,
                f"the adapter changes {quoted(str(self.embedding))} or its tied head, "
                f"but not both alike, and in this model {TIE_KEY} governs more than those two. "
                "Run it with PEFT, unmerged, or train it with ensure_weight_tying.",
            )
        if self.config:
            self.config[TIE_KEY] = False
        for level in self._levels(TIE_KEY):
            level[TIE_KEY] = False
        self.head = self.head or self._head_name()
        return self.head

    def _levels(self, key: str) -> Iterator[dict[str, Any]]:
        levels = (self.config, self.config.get("text_config"))
        return (level for level in levels if isinstance(level, dict) and key in level)

    def resize(self, tensors: Mapping[str, Tensor]) -> None:
        """Make `vocab_size` true. Every tensor with a row for each token must have grown alike."""
        old_rows = {name: tensor.shape[:1] for name, tensor in self._ends.items()}
        new_rows = {name: tensors[name].shape[:1] for name in self._ends}
        if self.head and self.embedding and self.head in tensors and self.head not in self._ends:
            old_rows[self.head] = old_rows[self.embedding]
            new_rows[self.head] = tensors[self.head].shape[:1]
        grown = next((name for name in old_rows if old_rows[name] != new_rows[name]), None)
        if grown is None or self._base.lists_components:
            return
        for name in old_rows:
            if old_rows[name] == old_rows[grown] and new_rows[name] != new_rows[grown]:
                raise MismatchError(
                    self._base.label,
                    f"the adapter makes {quoted(grown)} {list(tensors[grown].shape)}, but leaves "
                    f"{quoted(name)} {list(tensors[name].shape)}. Save the adapter with both "
                    "(save_embedding_layers=True), or resize the base first.",
                )
        for level in self._levels("vocab_size"):
            level["vocab_size"] = new_rows[grown][0]

    def set_task(self, task: str | None, replaced: Mapping[str, Tensor]) -> None:
        """Name the class that has the adapter's classifier, and count its labels."""
        classifiers = [
            name for name in replaced if _CLASSIFIER.search(name) and replaced[name].ndim
        ]
        if not classifiers or "model_type" not in self.config:
            return
        classes = self.config.get("architectures")
        if task in _TASK_CLASSES and isinstance(classes, list):
            ending = _TASK_CLASSES[task]
            self.config["architectures"] = [_CLASS_ENDING.sub(ending, str(c)) for c in classes]
        count, known = replaced[classifiers[0]].shape[0], self.config.get("id2label")
        if count != (len(known) if isinstance(known, dict) else _USUAL_LABELS):
            self.config["id2label"] = {str(n): f"LABEL_{n}" for n in range(count)}
            self.config["label2id"] = {f"LABEL_{n}": n for n in range(count)}
            self.config.pop("num_labels", None)


def is_embedding(name: str) -> bool:
    return _EMBEDDING.search(name) is not None


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def may_replace(name: str, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether the shapes agree, or differ only by more tokens or other labels."""
    if is_embedding(name) or is_head(name) or _CLASSIFIER.search(name):
        return len(old) == len(new) and old[1:] == new[1:]
    return old == new

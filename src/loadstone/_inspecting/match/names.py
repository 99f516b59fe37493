"""How alike two tensors' names are, across the habits of different frameworks."""

from __future__ import annotations

import functools
import re

NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_SUFFIXES = re.compile(r"(/\.ATTRIBUTES/VARIABLE_VALUE|:0|\.value)$")
_ROLES = {
    **dict.fromkeys(("weight", "weights", "kernel", "w", "gamma", "scale", "g"), "weight"),
    **dict.fromkeys(("embedding", "embeddings", "table"), "weight"),
    **dict.fromkeys(("bias", "biases", "b", "beta", "offset"), "bias"),
    **{"mean": "mean", "var": "var", "variance": "var"},
}
_SYNONYMS = {
    **{"query": "q", "key": "k", "value": "v", "wq": "q", "wk": "k", "wv": "v", "wo": "o"},
    **{"output": "o", "out": "o", "attention": "attn", "att": "attn", "self": "attn"},
    **dict.fromkeys(("embedding", "embeddings", "embed", "emb"), "embed"),
    **dict.fromkeys(("norm", "ln", "layernorm", "bn", "batchnorm", "normalization"), "norm"),
    **dict.fromkeys(("mlp", "ffn", "ff", "feed", "forward"), "mlp"),
    **dict.fromkeys(("word", "token", "tokens", "tok", "wte"), "token"),
    **dict.fromkeys(("position", "positions", "positional", "pos", "wpe"), "pos"),
    **dict.fromkeys(("layer", "layers", "block", "blocks", "blk", "h"), "layer"),
    **dict.fromkeys(("dense", "linear", "proj", "projection", "fc"), "dense"),
}
# Nearly every name has some of these, so they say little.
_COMMON = {"layer": 0.2, "dense": 0.3, "model": 0.1, "params": 0.1, "module": 0.1}


def role(name: str) -> str | None:
    """Whether it is a weight, a bias or a running statistic, if its last word tells."""
    words = [word for word in _WORD.findall(_SUFFIXES.sub("", name)) if not word.isdigit()]
    return _ROLES.get(words[-1].lower()) if words else None


@functools.lru_cache(maxsize=1 << 16)
def _words(name: str) -> frozenset[str]:
    words = [word.lower() for word in _WORD.findall(_SUFFIXES.sub("", name))]
    if words and words[-1] in _ROLES and not words[-1].startswith("embed"):
        words.pop()
    return frozenset(_SYNONYMS.get(word, word) for word in words)


def likeness(a: str, b: str) -> float:
    """From 0 to 1: the share of their words that both have. Equal names get more."""
    if a == b:
        return 2
    ours, theirs = _words(a), _words(b)
    both, either = (
        sum(_COMMON.get(w, 1) for w in words) for words in (ours & theirs, ours | theirs)
    )
    return both / either if either else 0

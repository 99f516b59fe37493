"""Reprs are short, and the trees for notebooks are small, inert and read nothing."""

import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import loadstone

HOSTILE = ['<img src=x onerror="alert(1)">', '"><script>alert(1)</script>', "</details>&amp;"]


class Tree(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def shown_things(state, path):
    written = loadstone.save(state, path)
    return [
        loadstone.open(path),
        written,
        loadstone.verify(path),
    ]


def test_many_tensors_and_long_names(tmp_path):
    state = {f"layers.{n // 10}.w{n % 10}": np.zeros(1, "f4") for n in range(2000)}
    for shown in shown_things(state | {"x" * 100_000: np.ones(1)}, tmp_path / "a.safetensors"):
        assert len(repr(shown)) < 500
        assert len(shown._repr_html_()) < 100_000
        assert "more" in Tree(shown).text


@pytest.mark.parametrize("name", ["t{}", "a.{}.w", "{0}." * 30 + "w"])
def test_the_tree_stops_growing(name):
    tensor = loadstone.open({"w": np.zeros(1)})["w"]
    checkpoint = loadstone.open({name.format(n): tensor for n in range(5000)})
    assert len(checkpoint._repr_html_()) < 100_000
    assert "5,000 tensors" in Tree(checkpoint).text


def test_names_stay_text(tmp_path):
    state = {f"{start}{name}": np.ones(1) for name in HOSTILE for start in ("", "a.")}
    for shown in shown_things(state, tmp_path / "<b x=1>.safetensors"):
        tree = Tree(shown)
        assert tree.tags <= {"div", "style", "details", "summary", "b", "i"}
        assert tree.attributes <= {"class", "open", "title"}
        assert HOSTILE[0] in tree.text


def test_a_checkpoint_is_shown_without_its_data(tmp_path):
    state = {"encoder.weight": np.ones((3, 4), "f4"), "encoder.bias": np.ones(4, "f2")}
    loadstone.save(state, tmp_path / "a.safetensors")
    with loadstone.open(tmp_path / "a.safetensors") as checkpoint:
        pass
    text = Tree(checkpoint).text
    assert "encoder 2 tensors, 56 B" in text
    assert "weight float32 [3, 4], 48 B" in text
    assert repr(checkpoint["encoder.bias"]) == "Tensor(shape=(4,), dtype=float16)"


def test_showing_imports_little(tmp_path):
    loadstone.save({"w": np.ones(1)}, tmp_path / "a.safetensors")
    code = (
        "import sys, loadstone; c = loadstone.open(sys.argv[1]); repr(c), loadstone.WriteReport;"
        "assert 'jinja2' not in sys.modules; c._repr_html_(); assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.safetensors"], check=True)

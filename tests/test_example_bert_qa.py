"""examples/bert_qa.py against transformers, with the real model."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hub_support import snapshot

EXAMPLE = Path(__file__).parents[1] / "examples" / "bert_qa.py"
qa = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))

SHORT = "The lighthouse at  Île-d'Aöra was built in 1874 by O'Malley & Sons, for £3,250.50."
FILLER = "".join(f"On day {n} the tide rose and fell, and no ship was seen. " for n in range(13))
LONG = (
    f"{FILLER}The cook hid the brass key inside a flour-barrel. {FILLER}A cat named Zéphyr slept."
)
CASES = [
    ("Who built the lighthouse?", SHORT, "O'Malley & Sons"),
    ("How much did the lighthouse cost?", SHORT, "£3,250.50"),
    ("Where is the lighthouse?", SHORT, "Île-d'Aöra"),
    ("Where did the cook hide the key?", LONG, "inside a flour-barrel"),
    ("What is the cat's name?", LONG, "Zéphyr"),
]


@pytest.fixture(scope="module")
def folder():
    files = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.txt"]
    return snapshot(qa.MODEL, files)


@pytest.fixture(scope="module")
def ours(folder):
    return qa.load_model(folder)


@pytest.fixture(scope="module")
def theirs(folder):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder).eval()

    def logits(ids):
        with torch.no_grad():
            output = model(torch.tensor([ids]))
        return torch.cat([output.start_logits, output.end_logits]).numpy()

    return logits, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("question", "passage", "expected"), CASES, ids=range(len(CASES)))
def test_logits_and_answers_match_transformers(ours, theirs, question, passage, expected):
    (network, tokenizer), (reference, reference_tokenizer) = ours, theirs
    seen = {}

    def recorded(ids):
        seen[tuple(ids)] = network(ids)
        return seen[tuple(ids)]

    found = qa.answer(recorded, tokenizer, question, passage)
    assert found.text == passage[found.start : found.end] == expected
    assert (len(seen) > 1) == (passage is LONG)

    room = qa.WINDOW - len(reference_tokenizer.tokenize(question)) - 3
    options = {"truncation": "only_second", "max_length": qa.WINDOW, "stride": room - qa.STEP}
    windows = reference_tokenizer(
        question, passage, return_overflowing_tokens=True, return_offsets_mapping=True, **options
    )
    assert list(map(list, seen)) == windows["input_ids"]
    spans = []
    for number, (ids, logits) in enumerate(seen.items()):
        starts, ends = reference(ids)
        np.testing.assert_allclose(logits, [starts, ends], atol=1e-3)
        offsets = windows["offset_mapping"][number]
        inside = [i for i, part in enumerate(windows.sequence_ids(number)) if part == 1]
        pairs = [(a, b) for a in inside for b in inside if 0 <= b - a < 30]
        spans += [(starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a, b in pairs]
    assert (found.start, found.end) == max(spans)[1:]


def test_each_token_is_judged_where_it_has_most_context():
    for count in (1, 300, 301, 428, 429, 1000):
        spans = qa.windows(count, 300)
        assert spans[-1].stop == count and all(span.stop < count for span in spans[:-1])
        for token, number in enumerate(qa.best_windows(spans, count)):
            context = [min(token - s.start, s.stop - 1 - token) + len(s) / 100 for s in spans]
            most = max(c for c, span in zip(context, spans, strict=True) if token in span)
            assert token in spans[number] and context[number] == pytest.approx(most)


def test_spans_are_short_in_order_and_from_the_best_window(ours):
    _, tokenizer = ours
    calls = []

    def network(ids):
        logits = np.full((2, len(ids)), -9.0)
        passage = logits[:, 3:-1]
        if not calls:
            logits[:, :3] = 99  # the question
            passage[0, 10], passage[1, [9, 39, 40]] = 5, [9, 3, 8]
            passage[:, -1] = 50  # at the edge, and seen better by a later window
        calls.append(ids)
        return logits

    found = qa.answer(network, tokenizer, "Why", "a " * 600)
    assert (found.start, len(found.text.split()), found.score) == (20, 30, 8)
    assert qa.answer(ours[0], tokenizer, "Why", " ") is None


def test_the_command_needs_no_framework(folder):
    block = "import runpy, sys; sys.modules.update(torch=None, transformers=None); del sys.argv[0]"
    run = f"{block}; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", run, EXAMPLE, "When was it built?", SHORT, "--model", folder]
    assert subprocess.check_output(command, text=True) == "1874\n"

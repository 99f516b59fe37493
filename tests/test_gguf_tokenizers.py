"""The tokenizer that goes into a GGUF file."""

import json
import shutil

import pytest
from gguf import TokenType
from gguf_models import TEMPLATE, VOCABULARY, edit_json, make_model, sentencepiece_model
from gguf_models import write_tokenizer as write_files
from tokenizers import Tokenizer

import loadstone

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
LETTERS = {"type": "Split", "pattern": {"Regex": r"\p{L}+"}, "behavior": "Isolated"}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "llama3")


@pytest.fixture
def with_tokenizer(weights, tmp_path):
    def make(kind):
        folder = tmp_path / "model"
        shutil.copytree(weights, folder, ignore=shutil.ignore_patterns("tokenizer*"))
        write_files(folder, kind)
        return folder

    return make


def written(folder):
    """The tokenizer's keys, without their prefixes."""
    loadstone.convert(folder, folder.parent / "a.gguf")
    with loadstone.open(folder.parent / "a.gguf") as checkpoint:
        return {
            key.removeprefix("tokenizer.").removeprefix("ggml."): value
            for key, value in checkpoint.metadata.items()
            if key.startswith("tokenizer.")
        }


def edit_model(folder, **changes):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=model | changes)


@pytest.mark.parametrize("kind", ["gpt-2", "qwen2", "llama-bpe"])
def test_byte_level_tokens_types_and_padding(with_tokenizer, kind):
    folder = with_tokenizer(kind)
    keys, ids = written(folder), Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    assert (keys["model"], keys["pre"], keys["chat_template"]) == ("gpt2", kind, TEMPLATE)
    padding = [f"[PAD{token_id}]" for token_id in range(len(ids), VOCABULARY)]
    assert keys["tokens"] == sorted(ids, key=ids.get) + padding
    types = [keys["token_type"][i] for i in (2, 3, ids["<tool>"], -1)]
    assert types == [TokenType.CONTROL, TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED]
    assert keys.get("add_bos_token", False) == (kind == "llama-bpe")


def test_no_bos_is_added_where_the_tokenizer_adds_none(with_tokenizer):
    folder = with_tokenizer("llama-bpe")  # for which llama.cpp adds one unless it is told
    edit_json(folder / "tokenizer.json", post_processor=None)
    assert written(folder)["add_bos_token"] is False


def test_the_tokenizers_eos_comes_before_the_configs(with_tokenizer):
    folder = with_tokenizer("sentencepiece")
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|im_end|>"})
    assert written(folder)["eos_token_id"] == 600


def test_symbols_of_sentencepiece_stay_whole(with_tokenizer):
    folder = with_tokenizer("sentencepiece")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(user_defined_symbols="<turn>"))
    keys = written(folder)
    assert keys["token_type"][keys["tokens"].index("<turn>")] == TokenType.USER_DEFINED


def test_vocab_and_merges_files_stand_for_tokenizer_json(with_tokenizer):
    folder = with_tokenizer("gpt-2")
    expected = written(folder)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<tool>": 600}')
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=["<|endoftext|>"])
    assert written(folder) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same(with_tokenizer, encoding):
    folder = with_tokenizer("qwen2")
    (folder / "chat_template.jinja").write_text("é\n{{ messages }}\n")
    expected = written(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert written(folder) == expected
    assert expected["chat_template"] == "é\n{{ messages }}\n"


def test_named_chat_templates_go_there_and_back(with_tokenizer, tmp_path):
    folder = with_tokenizer("qwen2")
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    keys = written(folder)
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("a", "b")
    assert keys["chat_templates"] == ["tool_use"]
    loadstone.convert(tmp_path / "a.gguf", f"{tmp_path}/back/", layout="transformers")
    assert written(tmp_path / "back")["chat_template.tool_use"] == "b"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer.*Whitespace"),
        ({"pre_tokenizer": {**BYTES, "add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [LETTERS, BYTES]}}, "Split"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTES, DIGITS]}}, "Digits"),
        ({"normalizer": {"type": "Lowercase"}}, "normalizer.*Lowercase"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"type": "BPE", "vocab": {"a": 0, "b": 9999}}}, "10,000 tokens"),
        ({"model": {"type": "BPE", "vocab": {"a": "0"}}}, "each token an id"),
        ({"added_tokens": [{"id": VOCABULARY, "content": "<new>"}]}, "'<new>' lie past"),
        ({"added_tokens": [{"id": 620, "content": "a"}]}, "'a' has several ids"),
        ({"added_tokens": ["a"]}, "lacks its id"),
    ],
)
def test_what_llama_cpp_would_tokenize_differently_is_refused(with_tokenizer, changes, message):
    folder = with_tokenizer("gpt-2")
    edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(loadstone.LoadstoneError, match=f"tokenizer.json: .*{message}"):
        written(folder)


def test_ignore_merges_matters_only_for_a_token_that_no_merge_makes(with_tokenizer):
    folder = with_tokenizer("llama-bpe")
    edit_model(folder, ignore_merges=False)
    assert written(folder)["pre"] == "llama-bpe"
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    edit_model(folder, vocab=vocab | {"Ġzebra": 620})
    assert written(folder)["pre"] == "smaug-bpe"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sentencepiece_model(model_type="unigram"), "unigram"),
        (lambda: sentencepiece_model()[:1000], "cut short|garbled"),
        (lambda: b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        (lambda: None, "no tokenizer.json or tokenizer.model"),
    ],
)
def test_other_tokenizer_models_are_refused(with_tokenizer, make, message):
    folder = with_tokenizer("sentencepiece")
    (folder / "tokenizer.model").unlink()
    if data := make():
        (folder / "tokenizer.model").write_bytes(data)
    with pytest.raises(loadstone.LoadstoneError, match=message):
        written(folder)

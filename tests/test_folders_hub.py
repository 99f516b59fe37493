"""Real models from the Hub, converted, cast and resharded, in their own libraries."""

import pytest
import torch
import transformers
from folder_support import llama
from hub_support import snapshot
from support import assert_same

import loadstone


def assert_same_outputs(ours, theirs, **inputs):
    """The original is rounded as the cast rounds, and both are run in float32."""
    with torch.no_grad():
        assert_same(ours.float()(**inputs).logits, theirs.half().float()(**inputs).logits)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        pytest.param(
            "openai-community/gpt2", transformers.AutoModelForCausalLM, marks=pytest.mark.slow
        ),
    ],
)
def test_a_language_model(tmp_path, name, kind):
    source = snapshot(name)
    report = loadstone.convert(source, tmp_path, dtype="fp16", max_shard_size="50MB")
    assert len(report.files) > 3
    ours, problems = kind.from_pretrained(tmp_path, output_loading_info=True)
    theirs, expected = kind.from_pretrained(source, output_loading_info=True)
    assert problems == expected
    assert not problems["missing_keys"]
    assert ours.dtype == torch.float16
    tokens = [
        transformers.AutoTokenizer.from_pretrained(path)("Hello, wörld", return_tensors="pt")
        for path in (tmp_path, source)
    ]
    assert_same(tokens[0].input_ids, tokens[1].input_ids)
    more = {"decoder_input_ids": tokens[0].input_ids} if "t5" in name else {}
    assert_same_outputs(ours, theirs, **tokens[0], **more)


def test_a_sentence_transformer_with_a_dense_module(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    source = snapshot("sentence-transformers/all-MiniLM-L6-v2")
    model = SentenceTransformer(source, device="cpu")
    sentences = ["A folder is a model.", "Bytes are not."]
    for folder in (source, str(tmp_path / "dense")):
        if folder != source:
            model.append(Dense(384, 8))
            model.save(folder, create_model_card=False, safe_serialization=False)
        loadstone.convert(folder, tmp_path / "out", dtype="fp16", max_shard_size="20MB")
        converted = SentenceTransformer(str(tmp_path / "out"), device="cpu")
        assert converted.encode(sentences) == pytest.approx(model.encode(sentences), abs=2e-3)


def test_a_peft_adapter(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(llama(), config).eval()
    tuned.save_pretrained(tmp_path / "m", safe_serialization=False)
    torch.save({}, tmp_path / "m" / "training_args.bin")
    loadstone.convert(tmp_path / "m", tmp_path / "out", dtype="fp16", max_shard_size=100)
    converted = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert_same_outputs(converted.half(), tuned, input_ids=torch.tensor([[1, 2, 3]]))

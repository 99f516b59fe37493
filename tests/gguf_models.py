"""Tiny random models of each architecture, with tokenizers that are trained on the spot."""

import io
import json
import random
from functools import cache

import gguf
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitting

TEXTS = [
    "Hello world, it's a test of 12345 tokens.",
    "The   cat'LL sat\n\n  on 42 mats\t(twice)!\r\n",
    "naïve café 東京タワー 🦙 камень",
    "def f(x):\n    return x+1000000  # HelloWorld/path\n",
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>\n{% endfor %}"
VOCABULARY = 640  # more than either tokenizer has, so there is padding
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {"qwen2": _WORDS + r"\p{N}" + _REST, "llama-bpe": _WORDS + r"\p{N}{1,3}" + _REST}

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
# The model type, the tokenizer, and the settings.
CASES = {
    "llama": ("llama", "sentencepiece", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama-bpe", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", "sentencepiece", {"head_dim": 32}),
    "mixtral": ("mixtral", "sentencepiece", {"num_local_experts": 8}),
    "qwen2": ("qwen2", "qwen2", {"rope_scaling": _YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen2",
        {"num_experts": 12, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma3": (
        "gemma3_text",
        "gemma",
        {**_GEMMA, "num_hidden_layers": 7, "rope_scaling": _LINEAR, "final_logit_softcapping": 9.0},
    ),
    "gpt2": ("gpt2", "gpt-2", {}),
}


def make_model(folder, case, dtype=torch.bfloat16, tokenizer=None, saving=None, **changes):
    model_type, usual_tokenizer, settings = CASES[case]
    settings = {**_SIZES, "bos_token_id": 1, "eos_token_id": 2, **settings, **changes}
    if model_type == "gpt2":
        del settings["num_key_value_heads"], settings["intermediate_size"]
        settings["n_ctx"] = settings["max_position_embeddings"]  # the converter reads only this
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model).to(dtype).save_pretrained(folder, **(saving or {}))
    write_tokenizer(folder, tokenizer or usual_tokenizer)
    return folder


def randomize(model):
    """Large enough that every weight, and every position, shows in the logits."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_norm = ("norm" in name or "ln_" in name) and name.endswith("weight")
            weight.normal_(1.0 if is_norm else 0.0, 1.2 / max(64, weight.shape[-1]) ** 0.5)
    return model


@cache
def _corpus():
    rng = random.Random(0)
    words = [word for text in TEXTS for word in text.split(" ")] + ["   ", "HelloWorld", "2024"]
    noise = ["".join(rng.choices("aeioustrnlh", k=rng.randint(2, 7))) for _ in range(300)]
    return [" ".join(rng.choices(words * 4 + noise, k=12)) for _ in range(300)]


@cache
def sentencepiece_model(**options):
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "vocab_size": 600,
        "hard_vocab_limit": False,
        **options,
    }
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()), model_writer=data, minloglevel=2, **settings
    )
    return data.getvalue()


@cache
def _byte_level_model():
    """Trained across word boundaries, so that a wrong split gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitting.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=splitting.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    return tokenizer.to_str()


def write_tokenizer(folder, kind):
    config = {"chat_template": TEMPLATE}
    if kind in ("sentencepiece", "gemma"):
        options = {"add_dummy_prefix": False} if kind == "gemma" else {}
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))
        added = {0: "<unk>", 1: "<s>", 2: "</s>", 600: "<|im_end|>", 601: "<tool>"}
        config |= {
            "tokenizer_class": "GemmaTokenizer" if kind == "gemma" else "LlamaTokenizer",
            "added_tokens_decoder": {
                str(token_id): {"content": text, "special": text != "<tool>", "normalized": False}
                for token_id, text in added.items()
            },
            **{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
            "add_bos_token": True,
        }
    else:
        _byte_level(kind).save(str(folder / "tokenizer.json"))
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": None}
        config |= {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _byte_level(kind):
    tokenizer = Tokenizer.from_str(_byte_level_model())
    tokenizer.add_tokens(["<tool>"])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = splitting.ByteLevel(add_prefix_space=False)
    if kind in PATTERNS:
        split = splitting.Split(Regex(PATTERNS[kind]), "isolated")
        as_bytes = splitting.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = splitting.Sequence([split, as_bytes])
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.post_processor = processors.ByteLevel()
    if kind == "llama-bpe":
        tokenizer.model.ignore_merges = True
        template = processors.TemplateProcessing(
            single="<|im_start|> $A",
            pair="<|im_start|> $A <|im_start|> $B",
            special_tokens=[("<|im_start|>", 1)],
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def read_gguf(path):
    """The metadata with its types, and the tensors with theirs, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    metadata = {
        key: (field.types, field.contents())
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    tensors = {
        tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes())
        for tensor in reader.tensors
    }
    return metadata, tensors

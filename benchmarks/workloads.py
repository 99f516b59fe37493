"""The files that the benchmarks read."""

from collections.abc import Callable
from pathlib import Path


def once(path: Path, write: Callable[[Path], object]) -> Path:
    """Write a file unless an earlier run finished it."""
    done = path.with_name(f".{path.name}.done")
    if not done.exists():
        write(path)
        done.touch()
    return path


def big_state() -> dict:
    """TinyLlama's shapes in bfloat16: 201 tensors, 2.2 GB."""
    import torch

    shapes = {"model.embed_tokens.weight": (32000, 2048)}
    for layer in range(22):
        for name, shape in {
            "self_attn.q_proj": (2048, 2048),
            "self_attn.k_proj": (256, 2048),
            "self_attn.v_proj": (256, 2048),
            "self_attn.o_proj": (2048, 2048),
            "mlp.gate_proj": (5632, 2048),
            "mlp.up_proj": (5632, 2048),
            "mlp.down_proj": (2048, 5632),
            "input_layernorm": (2048,),
            "post_attention_layernorm": (2048,),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
    shapes |= {"model.norm.weight": (2048,), "lm_head.weight": (32000, 2048)}
    torch.manual_seed(0)
    pool = torch.randn(32000 * 2048 + len(shapes)).bfloat16()
    return {
        name: pool[start:][: torch.Size(shape).numel()].reshape(shape).clone()
        for start, (name, shape) in enumerate(shapes.items())
    }


def big_zip(data: Path) -> Path:
    import torch

    return once(data / "big.pt", lambda path: torch.save(big_state(), path))


def big_legacy(data: Path) -> Path:
    import torch

    def write(path: Path) -> None:
        torch.save(big_state(), path, _use_new_zipfile_serialization=False)

    return once(data / "big-legacy.pt", write)


def big_safetensors(data: Path) -> Path:
    from safetensors.torch import save_file

    return once(data / "big.safetensors", lambda path: save_file(big_state(), path))


def many_zip(data: Path) -> Path:
    """20,000 tensors of 1 KiB."""
    import torch

    def write(path: Path) -> None:
        names = (f"blocks.{n // 10}.part{n % 10}.weight" for n in range(20_000))
        torch.save({name: torch.randn(16, 16) for name in names}, path)

    return once(data / "many.pt", write)


def half(data: Path) -> Path:
    """A Llama folder of 1.1 GB in bfloat16, with a real tokenizer."""
    return once(data / "half", _write_half)


def half_tuned(data: Path, number: int = 1) -> Path:
    """`half` with a little noise on every weight, as a fine-tune leaves it."""
    import shutil

    import torch
    from safetensors.torch import load_file, save_file

    def write(path: Path) -> None:
        base = half(data)
        shutil.copytree(
            base, path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        torch.manual_seed(number)
        state = load_file(base / "model.safetensors")
        for weight in state.values():
            weight += torch.randn(weight.shape) * 0.002
        save_file(state, path / "model.safetensors", {"format": "pt"})

    return once(data / f"half-tuned-{number}", write)


def _write_half(path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    tokenizer.save_pretrained(path)

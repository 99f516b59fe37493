"""Merging an adapter, beside PEFT."""

from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.rows.core import LOADSTONE
from benchmarks.rows.dequantizing import copy_of, synced
from benchmarks.workloads import half, once


def half_with_adapter(data: Path) -> Path:
    """`half`, and beside it a rank-16 LoRA on every linear layer."""

    def write(path: Path) -> None:
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        config = LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
        )
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(half(data)), config)
        model.save_pretrained(path)

    once(data / "half-lora", write)
    return half(data)


_PEFT = """
from peft import PeftModel
from transformers import AutoModelForCausalLM
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), source + "-lora")
model.merge_and_unload().save_pretrained(target)
"""

ROWS = [
    Row(
        "lora",
        "Merge a rank-16 LoRA on every linear layer of half, synced",
        half_with_adapter,
        {
            OURS: Command(
                [LOADSTONE, "convert", "{source}", "{out}/model/", "--lora", "{source}-lora"]
            ),
            "PEFT": synced(_PEFT),
            "cp and sync": copy_of("{source}"),
        },
        ["PEFT"],
        4,
        most_mib=300,
    )
]

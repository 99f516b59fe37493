"""Writing GGUF, beside llama.cpp's converter and quantiser. `make bench` installs those."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import OURS, Command, Row
from benchmarks.rows.core import LOADSTONE
from benchmarks.workloads import half, once

_LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", Path(__file__).parents[2] / ".llama-cpp"))
_CONVERTER = str(_LLAMA_CPP / "source" / "convert_hf_to_gguf.py")
_QUANTIZER = str(_LLAMA_CPP / "programs" / "bin" / "llama-quantize")
_TARGET = "{out}/model.gguf"
_PEFT_MERGE = """\
import sys, peft, transformers
base, adapter, merged = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
transformers.AutoTokenizer.from_pretrained(base).save_pretrained(merged)"""


def half_and_gguf(data: Path) -> Path:
    """A folder with `half` as base/, and as the converter's bf16.gguf."""

    def write(path: Path) -> None:
        _link_half(data, path)
        command = _convert(f"{path}/base", f"{path}/bf16.gguf", "bf16")
        subprocess.run(command, check=True, capture_output=True)

    return once(data / "half-and-gguf", write)


def half_and_adapter(data: Path) -> Path:
    """A folder with `half` as base/, and a rank-16 LoRA on every linear layer as adapter/."""

    def write(path: Path) -> None:
        import peft
        import torch
        import transformers

        _link_half(data, path)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(path / "base", dtype="auto")
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(model, config).save_pretrained(path / "adapter")

    return once(data / "half-and-adapter", write)


def _link_half(data: Path, path: Path) -> None:
    (path / "base").mkdir(parents=True, exist_ok=True)
    for file in half(data).iterdir():
        (path / "base" / file.name).unlink(missing_ok=True)
        (path / "base" / file.name).hardlink_to(file)


def _convert(folder: str, target: str, outtype: str) -> list[str]:
    return [sys.executable, _CONVERTER, folder, "--outfile", target, "--outtype", outtype]


def _synced(*steps: list[str]) -> Command:
    """The commands in turn and without their logs, then a sync of the result alone."""
    lines = [f"{shlex.join(step)} 2>/dev/null" for step in (*steps, ["sync", _TARGET])]
    return Command(["sh", "-c", " && ".join(lines)])


def _ours(folder: str, *options: str) -> Command:
    return Command([LOADSTONE, "convert", folder, _TARGET, *options])


_COPY = _synced(["cp", "{source}/model.safetensors", _TARGET])
ROWS = [
    Row(
        "gguf-bf16",
        "Convert half to GGUF bf16, synced",
        half,
        {
            OURS: _ours("{source}", "--dtype", "bf16"),
            "convert_hf_to_gguf.py": _synced(_convert("{source}", _TARGET, "bf16")),
            "cp and sync": _COPY,
        },
        ["convert_hf_to_gguf.py"],
        5,
        most_mib=300,
    ),
    Row(
        "gguf-q8",
        "Convert half to GGUF Q8_0, synced",
        half,
        {
            OURS: _ours("{source}", "--quantize", "Q8_0"),
            "convert_hf_to_gguf.py": _synced(_convert("{source}", _TARGET, "q8_0")),
            "cp and sync": _COPY,
        },
        ["convert_hf_to_gguf.py"],
        5,
        most_mib=300,
    ),
    Row(
        "gguf-q4",
        "Convert half to GGUF Q4_K_M, synced",
        half_and_gguf,
        {
            OURS: _ours("{source}/base", "--quantize", "Q4_K_M"),
            "llama-quantize alone": _synced([_QUANTIZER, "{source}/bf16.gguf", _TARGET, "Q4_K_M"]),
        },
        ["llama-quantize alone"],
        1.5,
        most_mib=300,
    ),
    Row(
        "gguf-line",
        "Merge a LoRA into half and write Q4_K_M, synced",
        half_and_adapter,
        {
            OURS: _ours("{source}/base", "--lora", "{source}/adapter", "--quantize", "Q4_K_M"),
            "PEFT, converter, llama-quantize": _synced(
                [sys.executable, "-c", _PEFT_MERGE, "{source}/base", "{source}/adapter", "{out}/m"],
                _convert("{out}/m", "{out}/bf16.gguf", "bf16"),
                [_QUANTIZER, "{out}/bf16.gguf", _TARGET, "Q4_K_M"],
            ),
        },
        ["PEFT, converter, llama-quantize"],
        1.5,
        most_mib=300,
    ),
]

"""Write the folders whose names start with "made-", with bitsandbytes and compressed-tensors.

Each has one or two layers in `input/`, and the library's own dequantised weights in
`expected.safetensors`. Run it here, with bitsandbytes 0.51 and compressed-tensors 0.21 installed.
"""

import json
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file


def write(name, tensors, expected, config):
    folder = Path(__file__).parent / f"made-{name}"
    (folder / "input").mkdir(parents=True, exist_ok=True)
    for path, state in (("input/model", tensors), ("expected", expected)):
        copies = {key: value.detach().contiguous().clone() for key, value in state.items()}
        save_file(copies, folder / f"{path}.safetensors")
    (folder / "input/config.json").write_text(json.dumps({"quantization_config": config}) + "\n")


def bitsandbytes_layers():
    tensors, expected = {}, {}
    for name, shape, dtype, options in [
        ("crossing", (7, 45), torch.float32, {"quant_type": "nf4", "compress_statistics": True}),
        (
            "labelled",
            (6, 48),
            torch.bfloat16,
            {"quant_type": "nf4", "quant_storage": torch.bfloat16},
        ),
        ("wide", (3, 256), torch.float16, {"quant_type": "nf4", "blocksize": 128}),
    ]:
        packed, state = bnb.quantize_4bit(torch.randn(shape).to(dtype), **options)
        tensors[f"{name}.weight"] = packed
        tensors |= {f"{name}.weight.{key}": v for key, v in state.as_dict(packed=True).items()}
        expected[f"{name}.weight"] = bnb.dequantize_4bit(packed, state)
    write("bnb", tensors, expected, {"quant_method": "bitsandbytes", "load_in_4bit": True})


def compressed_tensors_layers():
    packed, grouped = "pack-quantized", {"strategy": "group", "group_size": 16}
    by_row, blocks = {"strategy": "channel"}, {"strategy": "block", "block_structure": [4, 32]}
    layers = {
        "three": (packed, (11, 3), {"num_bits": 3, "symmetric": False, **grouped}),
        "five": (packed, (11, 1), {"num_bits": 5, "symmetric": False, **by_row}),
        "whole": (packed, (1,), {"num_bits": 2, "strategy": "tensor"}),
        "bytes": ("int-quantized", (11, 1), {"num_bits": 8, "symmetric": False, **by_row}),
        "scalar": ("float-quantized", (1,), {"type": "float", "strategy": "tensor"}),
        "blocks": ("float-quantized", (3, 2), {"type": "float", **blocks}),
    }
    tensors, expected, groups = {}, {}, {}
    for name, (layout, grid, options) in layers.items():
        weights = QuantizationArgs(**options)
        scheme = QuantizationScheme(targets=[f"re:.*{name}$"], weights=weights, format=layout)
        state = {
            "weight": torch.randn(11, 48).half(),
            "weight_scale": (torch.rand(grid) + 1).half() / 2 ** (weights.num_bits - 2),
        }
        if not weights.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 3, grid, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(layout)
        state = compressor.compress(state, scheme)
        tensors |= {f"model.{name}.{key}": value for key, value in state.items()}
        expected[f"model.{name}.weight"] = compressor.decompress(state, scheme)["weight"]
        groups[name] = scheme.model_dump(mode="json", exclude_none=True)
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    write("compressed-tensors", tensors, expected, {**config, "config_groups": groups})


if __name__ == "__main__":
    torch.manual_seed(0)
    bitsandbytes_layers()
    compressed_tensors_layers()

"""Record the blocks that ggml itself makes of some awkward weights.

Usage: python make.py PATH/TO/libggml-base.so (it comes with llama.cpp)
"""

import ctypes
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

rng = np.random.default_rng(0)
plain = rng.standard_t(4, (6, 512)) * 0.02
rows = [*plain, np.abs(plain[0]) + 1, -np.abs(plain[1]), plain[2] * 1e-3, plain[3] * 1e4]
rows += [np.round(plain[4] * 100) / 2 + 0, np.repeat(plain[5, :16], 32), np.zeros(512)]
rows += [plain[0] * np.repeat(rng.choice([0, 1e-3, 1], 32), 16) + 0]
weights = np.array(rows).astype(ml_dtypes.bfloat16).astype(np.float32)

library, answers = ctypes.CDLL(sys.argv[1]), {"weights": weights}
for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    answers[name] = np.zeros((len(weights), 512 // values, size), np.uint8)
    quantize = getattr(library, f"quantize_row_q{name[1:]}_ref")
    quantize(weights.ctypes, answers[name].ctypes, ctypes.c_int64(weights.size))
np.savez_compressed(Path(__file__).with_name("answers.npz"), **answers)

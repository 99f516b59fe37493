import numpy as np
import pytest

import loadstone

# A bar stands for the separator between the layer and the kind.
NAMES = [
    "model.layers.3|self_attn.q_proj.weight",
    "|model.embed_tokens.weight",
    "transformer.h.11|ln_1.weight",
    "bert.encoder.layer.2|attention.output.LayerNorm.bias",
    "encoder.block.0|layer.1.DenseReluDense.wi_0.weight",
    "base_model.model.model.layers.3|self_attn.q_proj.lora_A.weight",
    "blk.7|ffn_gate_exps.weight",
    "layer1.0|downsample.1.weight",
    "blocks.1.2|conv_pw.weight",
    "stages.1.blocks.2|mlp.fc1.weight",
    "|conv1.weight",
    "down_blocks.0.attentions.1.transformer_blocks.0|attn1.to_out.0.weight",
    "mid_block.resnets.1|conv1.bias",
    "|time_embedding.linear_1.weight",
    "text_encoder_2/text_model.encoder.layers.5|mlp.fc1.weight",
    "params.Transformer.encoderblock_4|MlpBlock_3.Dense_0.kernel",
    "params.Dense_1|kernel",
    "opt_state.0.mu.layers_3|kernel",
    "bert/encoder/layer_10|attention/self/query/kernel",
    "optimizer_states.0.state.12|exp_avg",
    "net.2|weight",
    "0|weight",
]


def groups(*names):
    report = loadstone.diff(*({name: np.full(2, n) for name in names} for n in (1.0, 2.0)))
    return list(report.by_layer), list(report.by_kind)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_splits_into_layer_and_kind(name):
    layer, kind = name.split("|")
    assert groups(name.removeprefix("|").replace("|", ".")) == ([layer], [kind])


def test_experts_are_one_kind_and_layers_are_in_order():
    names = [f"model.layers.{n}.mlp.experts.{e}.w1.weight" for n in (10, 2) for e in range(3)]
    assert groups(*names) == (["model.layers.2", "model.layers.10"], ["mlp.experts.*.w1.weight"])

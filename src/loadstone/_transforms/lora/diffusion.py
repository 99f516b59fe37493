"""From the names in the original Stable Diffusion and FLUX code to those in diffusers.

kohya's trainers use the original names for SDXL and FLUX. Every name here has underscores for
dots, as kohya's have, since nothing says which of their underscores were dots.
"""

from __future__ import annotations

import re

_UNET_LAYERS = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}
_RESNET_LAYERS = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_UNET_BLOCK = re.compile(r"(?:(input|output)_blocks_(\d{1,9})|middle_block)_(\d)_(.+)")


def unet_name(name: str, layers_per_block: int) -> str:
    """The name in a diffusers UNet. Any other name is returned as it is."""
    found = _UNET_BLOCK.fullmatch(name)
    if name in _UNET_LAYERS or not found:
        return _UNET_LAYERS.get(name, name)
    side, number, place, layer = found.groups()
    kind = "resnets" if layer in _RESNET_LAYERS else "attentions"
    layer = _RESNET_LAYERS.get(layer, layer)
    if side is None:
        return f"mid_block_{kind}_{int(place) // 2}_{layer}"
    # Each level has one block more than its layers. Going down, conv_in is block 0.
    level, index = divmod(int(number) - (side == "input"), layers_per_block + 1)
    if side == "input":
        part = "downsamplers_0_conv" if layer == "op" else f"{kind}_{index}_{layer}"
        return f"down_blocks_{level}_{part}"
    part = "upsamplers_0_conv" if layer == "conv" else f"{kind}_{index}_{layer}"
    return f"up_blocks_{level}_{part}"


# Where there are several names, diffusers has cut the layer's outputs into them, in this order.
_FLUX_LAYERS = {
    "double_blocks_img_attn_qkv": ("attn_to_q", "attn_to_k", "attn_to_v"),
    "double_blocks_img_attn_proj": ("attn_to_out_0",),
    "double_blocks_img_mlp_0": ("ff_net_0_proj",),
    "double_blocks_img_mlp_2": ("ff_net_2",),
    "double_blocks_img_mod_lin": ("norm1_linear",),
    "double_blocks_txt_attn_qkv": ("attn_add_q_proj", "attn_add_k_proj", "attn_add_v_proj"),
    "double_blocks_txt_attn_proj": ("attn_to_add_out",),
    "double_blocks_txt_mlp_0": ("ff_context_net_0_proj",),
    "double_blocks_txt_mlp_2": ("ff_context_net_2",),
    "double_blocks_txt_mod_lin": ("norm1_context_linear",),
    "single_blocks_linear1": ("attn_to_q", "attn_to_k", "attn_to_v", "proj_mlp"),
    "single_blocks_linear2": ("proj_out",),
    "single_blocks_modulation_lin": ("norm_linear",),
}
_FLUX_BLOCKS = {"double_blocks": "transformer_blocks", "single_blocks": "single_transformer_blocks"}
_FLUX_BLOCK = re.compile(r"(double_blocks|single_blocks)_(\d+)_(.+)")
FLUX_SWAPPED = "final_layer_adaLN_modulation_1"
"""The original gives this layer's shift and then its scale; diffusers gives the scale first."""
_FLUX_OUTER_LAYERS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_text_embed_timestep_embedder_linear_1",
    "time_in_out_layer": "time_text_embed_timestep_embedder_linear_2",
    "vector_in_in_layer": "time_text_embed_text_embedder_linear_1",
    "vector_in_out_layer": "time_text_embed_text_embedder_linear_2",
    "guidance_in_in_layer": "time_text_embed_guidance_embedder_linear_1",
    "guidance_in_out_layer": "time_text_embed_guidance_embedder_linear_2",
    "final_layer_linear": "proj_out",
    FLUX_SWAPPED: "norm_out_linear",
}


def flux_names(name: str) -> list[str]:
    """The names in a diffusers FLUX transformer, or none if this is not one of FLUX's."""
    if name in _FLUX_OUTER_LAYERS:
        return [_FLUX_OUTER_LAYERS[name]]
    if found := _FLUX_BLOCK.fullmatch(name):
        blocks, number, layer = found.groups()
        layers = _FLUX_LAYERS.get(f"{blocks}_{layer}", ())
        return [f"{_FLUX_BLOCKS[blocks]}_{number}_{part}" for part in layers]
    return []


def attention_names(name: str) -> list[str]:
    """What early diffusers may have meant: it called all projections to_q and so on."""
    start, _, projection = name.rpartition("_to_")
    if projection not in ("q", "k", "v", "out"):
        return []
    return [f"{start}_{projection}_proj", f"{name}_0"]

"""Adapters for image models, under diffusers' and kohya's names, against diffusers' own fusing."""

import re

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.loaders import lora_conversion_utils
from safetensors.torch import save_file

import loadstone

pytestmark = pytest.mark.filterwarnings("ignore")
BLOCK = "down_blocks.1.attentions.0.transformer_blocks.0"


def make_pipeline():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(4, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    return diffusers.StableDiffusionPipeline(
        unet=unet,
        text_encoder=transformers.CLIPTextModel(text),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(["vae", "tokenizer", "safety_checker", "feature_extractor"]),
        requires_safety_checker=False,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("pipeline")
    make_pipeline().save_pretrained(path)
    return path


def factors(name, shape, down=".lora_down.weight", up=".lora_up.weight", alpha=None):
    kernel = [1] * (len(shape) - 2)
    state = {name + down: torch.randn(2, *shape[1:]), name + up: torch.randn(shape[0], 2, *kernel)}
    return state | ({f"{name}.alpha": torch.tensor(alpha)} if alpha else {})


def assert_fuses_like_diffusers(folder, adapter, out):
    theirs = make_pipeline()
    theirs.load_lora_weights(
        adapter.parent, weight_name=adapter.name, unet_config=theirs.unet.config
    )
    theirs.fuse_lora(lora_scale=0.5)
    theirs.unload_lora_weights()
    loadstone.convert(folder, f"{out}/", lora=(adapter, 0.5))
    for name in "unet", "text_encoder":
        want = getattr(theirs, name)
        ours = type(want).from_pretrained(out / name)
        torch.testing.assert_close(ours.state_dict(), want.state_dict())


KOHYA = {
    f"lora_unet_{BLOCK.replace('.', '_')}_attn2_to_out_0": (8, 8),
    "lora_unet_mid_block_attentions_0_proj_in": (8, 8, 1, 1),
    "lora_unet_up_blocks_0_resnets_0_conv1": (8, 16, 3, 3),
}
# As kohya names SDXL's layers, after Stability's own code.
KOHYA_ORIGINAL = {
    "lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_q": (8, 8),
    "lora_unet_input_blocks_1_0_in_layers_2": (4, 4, 3, 3),
    "lora_unet_input_blocks_2_0_op": (4, 4, 3, 3),
    "lora_unet_middle_block_2_out_layers_3": (8, 8, 3, 3),
    "lora_unet_middle_block_1_proj_out": (8, 8, 1, 1),
    "lora_unet_output_blocks_1_2_conv": (8, 8, 3, 3),
    "lora_unet_output_blocks_2_0_skip_connection": (4, 12, 1, 1),
    "lora_unet_output_blocks_0_0_emb_layers_1": (8, 16),
}
TEXT = {f"lora_te_text_model_encoder_layers_0_self_attn_{n}_proj": (8, 8) for n in ("q", "out")}


def kohya(layers):
    return {
        k: v for name, shape in layers.items() for k, v in factors(name, shape, alpha=3.0).items()
    }


@pytest.mark.parametrize("layers", [KOHYA, KOHYA_ORIGINAL])
def test_kohyas_names(folder, layers, tmp_path):
    save_file(kohya(layers | TEXT), tmp_path / "style.safetensors")
    assert_fuses_like_diffusers(folder, tmp_path / "style.safetensors", tmp_path / "fused")


def test_early_diffusers_names(folder, tmp_path):
    state = {}
    for layer in "to_q", "to_out":
        name = f"unet.{BLOCK}.attn1.processor.{layer}"
        state |= factors(name, (8, 8), "_lora.down.weight", "_lora.up.weight")
    name = "text_encoder.text_model.encoder.layers.0.self_attn.v_proj.lora_linear_layer"
    state |= factors(name, (8, 8), ".down.weight", ".up.weight")
    save_file(state, tmp_path / "old.safetensors")
    assert_fuses_like_diffusers(folder, tmp_path / "old.safetensors", tmp_path / "fused")


def test_diffusers_names_with_alphas_in_the_metadata(folder, tmp_path):
    pipeline, saved = make_pipeline(), {}
    for name, layers, alpha in (
        ("unet", ["to_k", "conv1"], 7),
        ("text_encoder", ["fc1", "out_proj"], 3),
    ):
        config = peft.LoraConfig(
            r=2, lora_alpha=alpha, target_modules=layers, init_lora_weights=False
        )
        getattr(pipeline, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipeline, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(tmp_path / "adapter", **saved)
    file = tmp_path / "adapter/pytorch_lora_weights.safetensors"
    assert_fuses_like_diffusers(folder, file, tmp_path / "fused")
    with loadstone.open(tmp_path / "adapter") as adapter:
        unet = loadstone.open(folder / "unet", lora=(adapter.subtree("unet"), 0.5))
        assert loadstone.diff(unet, tmp_path / "fused/unet").equal


def test_one_component(folder):
    adapter = kohya(KOHYA)
    alone, whole = (
        loadstone.open(folder / "unet", lora=adapter),
        loadstone.open(folder, lora=adapter),
    )
    assert loadstone.diff(alone, whole.subtree("unet")).equal
    assert not loadstone.diff(alone, folder / "unet").equal
    with pytest.raises(loadstone.MismatchError, match="lora_te_text_model"):
        loadstone.open(folder / "unet", lora=kohya(KOHYA | TEXT))


def test_a_single_file_checkpoint():
    names = {
        f"lora_unet_{BLOCK.replace('.', '_')}_attn1_to_q": (
            "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn1.to_q.weight"
        ),
        next(iter(TEXT)): (
            "cond_stage_model.transformer.text_model.encoder.layers.0.self_attn.q_proj.weight"
        ),
    }
    adapter = kohya(dict.fromkeys(names, (8, 8)))
    ours = loadstone.load(
        {name: torch.zeros(8, 8) for name in names.values()}, "torch", lora=adapter
    )
    for module, name in names.items():
        want = adapter[f"{module}.lora_up.weight"] @ adapter[f"{module}.lora_down.weight"] * 1.5
        torch.testing.assert_close(ours[name], want)


def test_kohyas_flux_names():
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "axes_dims_rope": (0, 2, 2)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 6, "pooled_projection_dim": 6}
    base = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).state_dict()
    layers = {"img_in": (8, 4), "single_blocks_0_linear2": (8, 40), "time_in_out_layer": (8, 8)}
    layers |= {"single_blocks_0_modulation_lin": (24, 8), "final_layer_adaLN_modulation_1": (16, 8)}
    for side in "img", "txt":
        shapes = {"attn_qkv": (24, 8), "attn_proj": (8, 8), "mlp_0": (32, 8), "mod_lin": (48, 8)}
        layers |= {f"double_blocks_0_{side}_{name}": shape for name, shape in shapes.items()}
    adapter = {}
    for name, shape in layers.items():
        adapter |= factors(f"lora_unet_{name}", shape)
    theirs = lora_conversion_utils._convert_kohya_flux_lora_to_diffusers(dict(adapter))
    want = dict(base)
    for name in (name for name in theirs if "lora_A" in name):
        weight = re.sub(r"^transformer\.|\.lora_A", "", name)
        want[weight] = base[weight] + theirs[name.replace("lora_A", "lora_B")] @ theirs[name]
    # diffusers cuts this layer at the full model's sizes, so here it is cut by hand.
    adapter |= (fused := factors("lora_unet_single_blocks_0_linear1", (56, 8)))
    down, up = fused.values()
    parts = "attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"
    for part, delta in zip(parts, (up @ down).split([8, 8, 8, 32]), strict=True):
        name = f"single_transformer_blocks.0.{part}.weight"
        want[name] = base[name] + delta
    torch.testing.assert_close(dict(loadstone.load(base, "torch", lora=adapter)), want)


def test_other_factorisations_are_refused_by_name(folder):
    adapter = kohya(KOHYA) | {
        "lora_unet_up_blocks_0_resnets_0_conv1.lora_mid.weight": torch.ones(2)
    }
    with pytest.raises(loadstone.MismatchError, match="lora_mid"):
        loadstone.open(folder, lora=adapter)
    with pytest.raises(loadstone.FormatError, match="hada_w1_a"):
        loadstone.open(folder, lora={"lora_unet_conv_in.hada_w1_a": torch.ones(2, 2)})

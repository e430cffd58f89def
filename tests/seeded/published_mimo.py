"""Small seeded MiMos in Xiaomi's quantised layouts, each with its dequantised original in transformers.

Nothing here reads a layout: rows are gathered as Xiaomi's were, quantised, and written back where they were.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import MiMoV2FlashConfig, MiMoV2FlashForCausalLM

from tests.seeded import drafting_mimo, packing, small_mimo

LAYOUTS = ["flash", "v2.5", "pro", "v2.6"]
BLOCK = 128
FP8 = torch.float8_e4m3fn
QUANTISATION = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [BLOCK, BLOCK],
}


def _layers(count, full):
    return {
        "num_hidden_layers": count,
        "hybrid_layer_pattern": [int(layer not in full) for layer in range(count)],
        "moe_layer_freq": [0] + [1] * (count - 1),
    }


def _heads(query, full_kv, window_kv):
    return {
        "num_attention_heads": query,
        "swa_num_attention_heads": query,
        "num_key_value_heads": full_kv,
        "swa_num_key_value_heads": window_kv,
    }


def _ignoring_o_proj(layers):
    names = [*(f"model.layers.{layer}" for layer in range(layers)), "model.decoder"]
    return QUANTISATION | {"ignored_layers": [f"{name}.self_attn.o_proj" for name in names]}


# The text model's values in XiaomiMiMo/MiMo-V2-Flash, MiMo-V2.5, MiMo-V2.5-Pro and MiMo-V2.6-Flash-RL.
_FAMILY = {
    "add_full_attention_sink_bias": False,
    "add_swa_attention_sink_bias": True,
    "attention_bias": False,
    "attention_chunk_size": 128,
    "head_dim": 192,
    "hidden_act": "silu",
    "intermediate_size": 16384,
    "layernorm_epsilon": 1e-5,
    "moe_intermediate_size": 2048,
    "n_group": 1,
    "n_shared_experts": None,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "partial_rotary_factor": 0.334,
    "routed_scaling_factor": None,
    "scoring_func": "sigmoid",
    "sliding_window": 128,
    "sliding_window_size": 128,
    "swa_head_dim": 192,
    "swa_rope_theta": 10_000,
    "swa_v_head_dim": 128,
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "v_head_dim": 128,
    "vocab_size": 152_576,
}
_FLASH_SIZES = {
    **_layers(48, full=[0, 5, 11, 17, 23, 29, 35, 41, 47]),
    **_heads(64, 4, 8),
    "attention_value_scale": 0.707,
    "hidden_size": 4096,
    "n_routed_experts": 256,
}
_FUSED = {
    "architectures": ["MiMoV2ForCausalLM"],
    "attention_projection_layout": "fused_qkv",
    "max_position_embeddings": 1_048_576,
    "model_type": "mimo_v2",
    "rope_theta": 10_000_000,
}
REAL_CONFIGS = {
    "flash": {
        **_FAMILY,
        **_FLASH_SIZES,
        "architectures": ["MiMoV2FlashForCausalLM"],
        "max_position_embeddings": 262_144,
        "model_type": "mimo_v2_flash",
        "quantization_config": QUANTISATION,
        "rope_theta": 5_000_000,
        "torch_dtype": "bfloat16",
    },
    "v2.5": {
        **_FAMILY,
        **_FLASH_SIZES,
        **_FUSED,
        "dtype": "bfloat16",
        "eos_token_id": 151_645,
        "quantization_config": _ignoring_o_proj(48) | {"store_dtype": "fp8"},
        "rope_scaling": {"rope_type": "default", "type": "default"},
    },
    "pro": {
        **_FAMILY,
        **_FUSED,
        **_layers(70, full=[0, 7, 15, 23, 31, 39, 47, 55, 62, 69]),
        **_heads(128, 8, 8),
        "attention_value_scale": 0.612,
        "hidden_size": 6144,
        "n_routed_experts": 384,
        "quantization_config": _ignoring_o_proj(70),
        "torch_dtype": "bfloat16",
    },
    "v2.6": {
        **_FAMILY,
        **_FLASH_SIZES,
        **_FUSED,
        "dtype": "bfloat16",
        "layernorm_epsilon": 1e-6,
        "moe_router_dtype": "bfloat16",
        "quantization_config": _ignoring_o_proj(48) | {"store_dtype": "mxfp4", "mxfp4_block_size": 32},
        "rope_parameters": {"partial_rotary_factor": 0.334, "rope_theta": 1e7, "rope_type": "default"},
    },
}

# With one full KV head there would be one chunk, and neither quirk.
SMALL_HEADS = dict.fromkeys(LAYOUTS, _heads(8, 2, 4)) | {"pro": _heads(8, 4, 4)}
SMALL_SIZES = {
    **_layers(3, full=[0, 2]),
    "eos_token_id": small_mimo.END_OF_TURN,
    "hidden_size": 256,
    "intermediate_size": 512,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": small_mimo.WINDOW - 1,
    "sliding_window_size": small_mimo.WINDOW - 1,
    "vocab_size": small_mimo.VOCAB_SIZE,
}
TOWER_CONFIGS = {"vision_config": {"depth": 1, "hidden_size": 8}, "audio_config": {"audio_channels": 1}}
TOWER_TENSORS = {
    "visual.patch_embed.proj.weight": (8, 3, 2, 16, 16),
    "visual.blocks.0.attn.qkv.weight": (24, 8),
    "visual.merger.ln_q.weight": (8,),
    "speech_embeddings.0.weight": (16, 8),
    "audio_encoder.input_local_transformer.layers.0.self_attn.q_proj.weight": (8, 8),
    "audio_encoder.projection.mlp.0.weight": (16, 32),
}


class Published(NamedTuple):
    folder: Path
    model: MiMoV2FlashForCausalLM


def build(layout, folder, seed=0):
    config = REAL_CONFIGS[layout] | SMALL_SIZES | SMALL_HEADS[layout]
    model = _original(config, seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        tensors = _quantise_model(model, config)
    if layout == "v2.5":
        config |= TOWER_CONFIGS
        tensors |= {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in TOWER_TENSORS.items()}
    small_mimo.save(model, folder)  # for the tokenizer
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    _write_shards(folder, tensors, layout)
    return Published(folder, model)


def _original(config, seed):
    rope = {"rope_type": "default", "partial_rotary_factor": config["partial_rotary_factor"]}
    native = MiMoV2FlashConfig(
        **{key: config[key] for key in small_mimo.SHARED_KEYS},
        layer_types=[
            ["full_attention", "sliding_attention"][kind] for kind in config["hybrid_layer_pattern"]
        ],
        mlp_layer_types=[["dense", "sparse"][kind] for kind in config["moe_layer_freq"]],
        sliding_window=config["sliding_window_size"] + 1,
        rms_norm_eps=config["layernorm_epsilon"],
        rope_parameters={
            "full_attention": rope | {"rope_theta": float(config["rope_theta"])},
            "sliding_attention": rope | {"rope_theta": float(config["swa_rope_theta"])},
        },
        attn_implementation="eager",
    )
    return small_mimo.randomise(drafting_mimo.add_draft_layers(MiMoV2FlashForCausalLM(native)), seed)


def _quantise_model(model, config):
    """The tensors to store. The model is left holding exactly the values that they stand for."""
    originals, stored = drafting_mimo.published_tensors(model), {}
    for stem in [name.removesuffix(".q_proj.weight") for name in originals if "q_proj" in name]:
        q, k, v = (originals.pop(f"{stem}.{part}_proj.weight") for part in "qkv")
        windowed = f"{stem}.attention_sink_bias" in originals
        for part, (weight, scale) in _quantise_attention(q, k, v, windowed, config).items():
            stored |= {f"{stem}.{part}_proj.weight": weight, f"{stem}.{part}_proj.weight_scale_inv": scale}
    for name, tensor in originals.items():
        if ".experts." in name and config["quantization_config"].get("store_dtype") == "mxfp4":
            codes, stored[f"{name}_scale"], unpacked = packing.to_fp4(tensor)
            stored[name] = codes.flatten(1)
            tensor.copy_(unpacked)
        elif name.endswith(("gate_proj.weight", "up_proj.weight", "down_proj.weight")):
            stored[name], stored[f"{name}_scale_inv"] = _quantise(tensor)
        else:
            stored[name] = (
                tensor.clone()
                if ".mlp.gate." in name and "moe_router_dtype" not in config
                else tensor.bfloat16()
            )
            tensor.copy_(stored[name])
    return stored


def _quantise_attention(q, k, v, windowed, config):
    groups = config["num_key_value_heads"]
    if config.get("attention_projection_layout") == "fused_qkv":
        # transformers always doubles a window layer's KV heads, so each of Pro's is there twice.
        heads = config["swa_num_key_value_heads"] if windowed else groups
        k, v = k.view(heads, -1, 192, k.shape[1]), v.view(heads, -1, 128, v.shape[1])
        chunks = zip(q.chunk(groups), k[:, 0].chunk(groups), v[:, 0].chunk(groups), strict=True)
        weights, scales = zip(*(_quantise(q_c, *k_c, *v_c) for q_c, k_c, v_c in chunks), strict=True)
        k[:, 1:], v[:, 1:] = k[:, :1], v[:, :1]
        return {"qkv": (torch.cat(weights), torch.cat(scales))}
    if windowed:
        return {"q": _quantise(q), "k": _quantise(k), "v": _quantise(v)}
    # Each head's K and V are one piece of 320 rows in three blocks. K keeps two scale rows, V the third.
    heads = [_quantise(*head) for head in zip(k.chunk(groups), v.chunk(groups), strict=True)]
    weights, scales = (torch.stack(parts) for parts in zip(*heads, strict=True))
    return {
        "q": _quantise(q),
        "k": (weights[:, :192].flatten(0, 1), scales[:, :2].flatten(0, 1)),
        "v": (weights[:, 192:].flatten(0, 1), scales[:, 2].clone()),
    }


def _quantise(*parts):
    """Treats the parts' rows as one matrix, and overwrites them with their dequantised values.

    Each block first gets a gain of its own, up to 8 times another's, so that no wrong scale is nearly right.
    """
    matrix = torch.cat(parts)
    weight = torch.empty(matrix.shape, dtype=FP8)
    scale = torch.empty([-(-size // BLOCK) for size in matrix.shape])
    for row, top in enumerate(range(0, matrix.shape[0], BLOCK)):
        for column, left in enumerate(range(0, matrix.shape[1], BLOCK)):
            block = slice(top, top + BLOCK), slice(left, left + BLOCK)
            values = matrix[block] * 2 ** (3 * torch.rand(()) - 2)
            scale[row, column] = values.abs().max() / 448
            weight[block] = (values / scale[row, column]).to(FP8)
            matrix[block] = weight[block].float() * scale[row, column]
    for part, rows in zip(parts, matrix.split([len(part) for part in parts]), strict=True):
        part.copy_(rows)
    return weight, scale


def _write_shards(folder, tensors, layout):
    """Tensors are dealt in turn, which parts each weight from its scale. Pro's index omits the MTP file."""
    if layout == "flash":
        shards = [f"model-{number:05}-of-00002.safetensors" for number in (1, 2)]
    else:
        shards = [f"model_pp0_ep{rank}_shard{shard}.safetensors" for rank in (0, 1) for shard in (0, 1)]
    files = {
        name: "model_mtp.safetensors" if ".mtp." in name else shards[turn % len(shards)]
        for turn, name in enumerate(sorted(tensors))
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    listed = {name: file for name, file in files.items() if layout != "pro" or ".mtp." not in name}
    index = {"metadata": {"total_size": sum(tensors[name].nbytes for name in listed)}, "weight_map": listed}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

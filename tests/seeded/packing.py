"""Rewrites a saved model in a publisher's quantised layout, and leaves the model with the same values.

Each unpacks by its format's definition, and none uses Transom's code.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "actorder": None}
_PROJECTION = r".*(_proj|per_layer_input_gate|_projection)\.weight"


def to_fp4(weight):
    """Return the codes [..., groups, 16], the scales, and what they stand for."""
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(dim=-1, keepdim=True) / 6).log2().round()
    codes = (groups[..., None] / 2 ** exponents[..., None] - FP4_LEVELS).abs().argmin(dim=-1)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return packed, (exponents[..., 0] + 127).to(torch.uint8), (FP4_LEVELS[codes] * 2**exponents).flatten(-2)


def stacked_mxfp4(name, weight):
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        blocks, scales, unpacked = to_fp4(weight.mT)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, unpacked.mT
    return None


def block_fp8(name, weight):
    if not re.fullmatch(_PROJECTION, name):
        return None
    rows, columns = (torch.arange(size) // 128 for size in weight.shape)
    generator = torch.Generator().manual_seed(len(name))
    scales = (
        (1 + 3 * torch.rand(rows[-1] + 1, columns[-1] + 1, generator=generator)) * weight.abs().max() / 448
    )
    values = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, values.float() * scales[rows][:, columns]


def packed_int4(group):
    def pack(name, weight):
        if not re.fullmatch(_PROJECTION, name):
            return None
        groups = weight.unflatten(-1, (-1, group))
        scales = (groups.abs().amax(dim=-1, keepdim=True) / 7.6).bfloat16()
        levels = (groups / scales).round().clamp(-8, 7)
        words = ((levels.flatten(1).long() + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(dim=-1)
        stored = {"packed": words.int(), "scale": scales[..., 0], "shape": torch.tensor(weight.shape)}
        return {f"{name}_{part}": tensor for part, tensor in stored.items()}, (
            levels * scales.float()
        ).flatten(1)

    return pack


def int4_settings(group=32, **weights):
    scheme = {
        "targets": ["Linear"],
        "input_activations": None,
        "weights": INT4_WEIGHTS | {"group_size": group} | weights,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", "re:.*embed_vision.*"],
    }


KINDS = {
    "mxfp4": (stacked_mxfp4, {"quant_method": "mxfp4"}),
    "fp8": (block_fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    "int4": (packed_int4(32), int4_settings(32)),
    "int4-wide": (packed_int4(64), int4_settings(64)),
}


def quantise(model, folder, kind):
    """Return the unpacked model."""
    pack, settings = KINDS[kind]
    path, stored, unpacked = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(path).items():
        tensors, unpacked[name] = pack(name, tensor) or ({name: tensor.clone()}, tensor.clone())
        stored |= tensors

    def replace_weights(tensors):
        path.unlink()  # a loaded model may still map it
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})

    replace_weights(unpacked)
    reference = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    replace_weights(stored)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return reference

"""MiMo-V2.5's published tower configs, and narrow towers that keep everything that is easy to get wrong."""

import json
from functools import partial

import torch
from safetensors.torch import save_file

from tests.models.towers.seeded import seeded
from transom.families import parse_spec, read_spec
from transom.models.towers.load import expected_tensors, load_towers
from transom.models.towers.mimo_audio import AudioTokenizer
from transom.models.towers.reader import survey
from transom.models.towers.settings import TowerSettings
from transom_cli.checkpoint.config import model_config
from transom_cli.checkpoint.settings import CheckpointSettings

REAL = {
    "vision_config": {
        "depth": 28,
        "fullatt_block_indexes": [0, 9, 18, 27],
        "hidden_act": "silu",
        "hidden_size": 1280,
        "in_chans": 3,
        "intermediate_size": 4608,
        "num_heads": 32,
        "num_key_value_heads": 8,
        "num_query_groups": 4,
        "out_hidden_size": 4096,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "spatial_patch_size": 16,
        "temporal_patch_size": 2,
        "tokens_per_second": 2,
        "use_sink": True,
        "visual_token_window_size": 64,
        "vit_window_attn_types": [-1, 0, 0, 0, 0, 1, 1, 1, 1] * 3 + [-1],
        "window_size": 128,
    },
    "audio_config": {
        "add_post_norm": True,
        "audio_channels": 20,
        "audio_segment_size": 6000,
        "group_size": 4,
        "input_full_attention": True,
        "input_local_attn_heads": 16,
        "input_local_dim": 1024,
        "input_local_head_dim": 64,
        "input_local_hidden_dropout": 0.0,
        "input_local_intermediate_size": 4096,
        "input_local_layers": 6,
        "out_hidden_size": 4096,
        "partial_rotary_factor": 1.0,
        "projection_layers": 2,
        "rope_theta": 640000,
        "speech_vocab_size": "1280",
        "speech_zeroemb_idx": "1024",
    },
    "processor_config": {
        "audio_avg_pooler": 2,
        "audio_channels": 20,
        "audio_end_token_id": 151674,
        "audio_fmax": None,
        "audio_fmin": 0,
        "audio_group_size": 4,
        "audio_hop_length": 240,
        "audio_input_id_per_second": 25.0,
        "audio_kernel_size": 3,
        "audio_n_mels": 128,
        "audio_nfft": 960,
        "audio_sampling_rate": 24000,
        "audio_segment_size": 6000,
        "audio_start_token_id": 151673,
        "audio_stride_size": 2,
        "audio_token_id": 151669,
        "audio_window_size": 960,
        "fps": 1.0,
        "image_max_pixels": 8388608,
        "image_min_pixels": 8192,
        "image_token_id": 151655,
        "max_frames": 3600,
        "merge_size": 2,
        "min_frames": None,
        "num_frames": None,
        "pad_token_id": 151643,
        "patch_size": 16,
        "rope_type": "rope",
        "temporal_compression_ratio": 1,
        "temporal_patch_size": 2,
        "use_per_grid_t_timestamps": False,
        "use_video_timestamps": True,
        "video_audio_interleave_length": 0.0,
        "video_end_token_id": 151671,
        "video_max_pixels": 8388608,
        "video_min_pixels": 8192,
        "video_start_token_id": 151670,
        "video_token_id": 151656,
        "video_total_max_pixels": 268435456,
        "vision_end_token_id": 151653,
        "vision_start_token_id": 151652,
    },
}
SMALL = {
    "hidden_size": 8,
    "vision_config": REAL["vision_config"]
    | {
        "depth": 5,
        "fullatt_block_indexes": [0, 4],
        "vit_window_attn_types": [-1, 0, 1, 1, -1],
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_heads": 4,
        "num_key_value_heads": 2,
        "out_hidden_size": 8,
    },
    "audio_config": REAL["audio_config"]
    | {
        "audio_channels": 3,
        "input_local_attn_heads": 2,
        "input_local_dim": 32,
        "input_local_head_dim": 16,
        "input_local_intermediate_size": 48,
        "input_local_layers": 2,
        "out_hidden_size": 8,
    },
    "processor_config": REAL["processor_config"]
    | {"image_max_pixels": 100_000, "video_total_max_pixels": 150_000},
}
TOKENIZER = {
    "d_model": 16,
    "encoder_attention_heads": 2,
    "encoder_attn_window_size": [128, 0],
    "encoder_causal": True,
    "encoder_ffn_dim": 40,
    "encoder_layers": 4,
    "encoder_skip_layer_id": 3,
    "avg_pooler": 2,
    "codebook_size": [32, 16, 8],
    "num_quantizers": 3,
    "hybrid_attention": True,
    "swa_per_block": 2,
    "n_mels": 128,
    "rope_theta": 10_000,
}
# ImageNet's, since vLLM's processor has no others.
PIXELS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def write(folder, **changes):
    """The towers alone. `changes` go into processor_config."""
    config = model_config(CheckpointSettings()) | SMALL
    config["processor_config"] = config["processor_config"] | changes
    (folder / "audio_tokenizer").mkdir(parents=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    for place, settings, expected in [
        (folder, config, expected_tensors(parse_spec(config))),
        (folder / "audio_tokenizer", TOKENIZER, survey(partial(AudioTokenizer, TOKENIZER, TowerSettings()))),
    ]:
        (place / "config.json").write_text(json.dumps(settings))
        save_file(
            {name: seeded(name, *shape) for name, (shape, _) in expected.items()}, place / "model.safetensors"
        )
    return folder


def load(folder, dtype=torch.float32, device="cpu", **settings):
    return load_towers(folder, read_spec(folder), TowerSettings(**settings), dtype, torch.device(device))

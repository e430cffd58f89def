"""The towers' configs in Xiaomi's spelling. Pixel limits are low, so that a picture is at most 256 tokens."""

from typing import Any

from transom_cli.checkpoint.tokenizer import END_OF_TEXT, MEDIA_IDS

_STAGES, _WORDS = 4, 64
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2}

PREPROCESSOR = _PATCHES | {
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
AUDIO_TOKENIZER = {
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_skip_layer_id": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "num_quantizers": _STAGES,
    "codebook_size": [_WORDS] * _STAGES,
    # As published.
    "activation_function": "gelu",
    "avg_pooler": 2,
    "encoder_attn_window_size": [128, 0],
    "encoder_causal": True,
    "hybrid_attention": True,
    "kernel_size": 3,
    "n_mels": 128,
    "rope_theta": 10_000,
    "stride_size": 2,
    "swa_per_block": 2,
}
_VISION = _PATCHES | {
    "depth": 3,
    "fullatt_block_indexes": [2],
    "vit_window_attn_types": [0, 1, -1],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "num_key_value_heads": 1,
    # As published.
    "hidden_act": "silu",
    "in_chans": 3,
    "spatial_merge_size": 2,
    "use_sink": True,
    "visual_token_window_size": 64,
}
_AUDIO = {
    "audio_channels": _STAGES,
    "input_local_attn_heads": 2,
    "input_local_dim": 64,
    "input_local_head_dim": 32,
    "input_local_intermediate_size": 128,
    "input_local_layers": 1,
    "speech_vocab_size": str(_WORDS + 1),
    "speech_zeroemb_idx": str(_WORDS),
    # As published.
    "add_post_norm": True,
    "audio_segment_size": 6000,
    "group_size": 4,
    "input_full_attention": True,
    "partial_rotary_factor": 1.0,
    "projection_layers": 2,
    "rope_theta": 640_000,
}
_PROCESSOR = _PATCHES | {
    "audio_channels": _STAGES,
    "image_max_pixels": 262_144,
    "video_max_pixels": 65_536,
    "video_total_max_pixels": 2_097_152,
    "pad_token_id": END_OF_TEXT,
    **{f"{role}_token_id": token for role, token in MEDIA_IDS.items()},
    # As published.
    "audio_fmax": None,
    "audio_fmin": 0,
    "audio_group_size": 4,
    "audio_hop_length": 240,
    "audio_n_mels": 128,
    "audio_nfft": 960,
    "audio_sampling_rate": 24_000,
    "audio_segment_size": 6000,
    "audio_window_size": 960,
    "fps": 1.0,
    "image_min_pixels": 8192,
    "max_frames": 3600,
    "merge_size": 2,
    "min_frames": None,
    "use_video_timestamps": True,
    "video_audio_interleave_length": 0.0,
    "video_min_pixels": 8192,
}


def tower_config(hidden_size: int) -> dict[str, Any]:
    """What config.json gains."""
    return {
        "vision_config": _VISION | {"out_hidden_size": hidden_size},
        "audio_config": _AUDIO | {"out_hidden_size": hidden_size},
        "processor_config": _PROCESSOR,
        "vocab_size": max(MEDIA_IDS.values()) + 1,
        **{f"{role}_token_id": MEDIA_IDS[role] for role in ("image", "video", "vision_start", "vision_end")},
    }

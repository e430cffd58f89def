"""Small Gemmas with their towers, as `save_pretrained` writes them, and their prompts in transformers."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from tests.models.towers.seeded import seeded

KINDS = ("gemma3", "gemma4", "gemma4-e", "gemma4-unified")
WINDOW, PATCH, POOLING = 21, 2, 3
BEGIN, PAD, END = 5, 6, 7
_SPELLINGS = {
    "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    "gemma4": ("<|image>", "<|image|>", "<image|>"),
}
_TEXT = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "max_position_embeddings": 4096,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_TEXT = _TEXT | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_GEMMA4_TOWER = _TOWER | {"patch_size": PATCH, "head_dim": 12, "position_embedding_size": 3 * 280}
_GEMMA4_TOKENS = {"boi_token_id": BEGIN, "image_token_id": PAD, "eoi_token_id": END}
_WHOLE_IMAGES = {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}


def template(image: str) -> str:
    parts = (
        "{% for p in m.content %}{{ "
        + repr(image)
        + " if p.type == 'image' else p.text | trim }}{% endfor %}"
    )
    content = "{% if m.content is string %}{{ m.content | trim }}{% else %}" + parts + "{% endif %}"
    turns = "{% for m in messages %}<turn>{{ m.role + '\\n' }}" + content + "</turn>{% endfor %}"
    return "<bos>" + turns + "{% if add_generation_prompt %}<turn>model{{ '\\n' }}{% endif %}"


def config(kind: str) -> transformers.PreTrainedConfig:
    if kind == "gemma3":
        return transformers.Gemma3Config(
            text_config=_TEXT | {"query_pre_attn_scalar": 16},
            vision_config=_TOWER | {"image_size": 72, "patch_size": 4},
            mm_tokens_per_image=81,
            boi_token_index=BEGIN,
            image_token_index=PAD,
            eoi_token_index=END,
        )
    if kind == "gemma4-unified":
        return transformers.Gemma4UnifiedConfig(
            text_config=_GEMMA4_TEXT | _WHOLE_IMAGES | {"num_global_key_value_heads": 1},
            vision_config={
                "patch_size": PATCH,
                "mm_embed_dim": 40,
                "output_proj_dims": 40,
                "mm_posemb_size": 280,
            },
            audio_config={},
            **_GEMMA4_TOKENS,
        )
    if kind == "gemma4":
        text = _WHOLE_IMAGES | {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        vision, audio = {"standardize": True, "num_key_value_heads": 2}, None
    else:
        text = {
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 272,
            "num_kv_shared_layers": 2,
        }
        vision, audio = {"use_clipped_linears": True, "num_key_value_heads": 1}, _AUDIO
    return transformers.Gemma4Config(
        text_config=_GEMMA4_TEXT | text,
        vision_config=_GEMMA4_TOWER | vision,
        audio_config=audio,
        **_GEMMA4_TOKENS,
    )


def _tensor(kind: str, name: str, shape: torch.Size) -> torch.Tensor:
    values = seeded(name, *shape) if shape else seeded(name, 1)[0]
    if name.endswith(("_min", "_max")):  # near enough to clip many values
        return values + (1.5 if name.endswith("_max") else -1.5)
    if name.endswith(("layer_scalar", "std_scale")):
        return 1 + values
    if name.endswith("std_bias"):
        return 10 * values
    if "embed_tokens" in name or name == "lm_head.weight":  # small, or a tied head repeats its input
        return 0.05 * seeded("embed_tokens", *shape)
    is_offset = kind == "gemma3" and "norm" in name and "vision_tower" not in name
    return values - 1 if is_offset else values


@cache
def model(kind: str) -> transformers.PreTrainedModel:
    with torch.random.fork_rng(devices=[]):
        built = transformers.AutoModelForImageTextToText.from_config(config(kind)).float().eval()
    built.load_state_dict(
        {name: _tensor(kind, name, each.shape) for name, each in built.state_dict().items()}
    )
    return built


def tokenizer(
    kind: str, spellings: tuple[str, str, str] | None = None
) -> transformers.PreTrainedTokenizerFast:
    """Bytes, and runs of line breaks, so that it shows whether texts are joined before they are split."""
    begin, pad, end = spellings or _SPELLINGS[kind[:6]]
    special = ["<pad>", "<eos>", "<bos>", "<turn>", "</turn>", begin, pad, end]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([AddedToken(each, special=True) for each in special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<eos>",
        bos_token="<bos>",
        pad_token="<pad>",
        extra_special_tokens={"boi_token": begin, "image_token": pad, "eoi_token": end},
        chat_template=template(begin if kind == "gemma3" else pad),
    )


def write(kind: str, folder: Path, **options) -> Path:
    """With no processor's config."""
    model(kind).save_pretrained(folder, **options)
    tokenizer(kind).save_pretrained(folder)
    return folder


def image_processor(kind: str, **settings):
    """The 12B's needs torchvision. Patches as large as its cells give the same, but for the resizing."""
    if kind == "gemma3":
        return Gemma3ImageProcessorPil(size={"height": 72, "width": 72}, **settings)
    if kind == "gemma4-unified":
        return Gemma4ImageProcessorPil(patch_size=PATCH * POOLING, pooling_kernel_size=1, **settings)
    return Gemma4ImageProcessorPil(patch_size=PATCH, **settings)


def inputs(kind: str, messages, pictures, words=None, **settings) -> dict[str, torch.Tensor]:
    """The model's arguments. The messages have a part {"type": "image"} for each of the Pillow images."""
    words, images = words or tokenizer(kind), image_processor(kind, **settings)
    text = words.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if kind == "gemma3":
        processor = transformers.Gemma3Processor(images, words, image_seq_length=81)
        return dict(processor([pictures], text, add_special_tokens=False, return_tensors="pt"))
    # Gemma4Processor's steps. The class cannot be built without torchvision, which its video side needs.
    pixels = images(pictures, return_tensors="pt")
    names = SimpleNamespace(
        boi_token=words.boi_token, image_token=words.image_token, eoi_token=words.eoi_token
    )
    first, *rest = text.split(words.image_token)
    runs = (transformers.Gemma4Processor.replace_image_token(names, pixels, n) for n in range(len(pictures)))
    text = first + "".join(run + after for run, after in zip(runs, rest, strict=True))
    ids = words(text, add_special_tokens=False, return_tensors="pt").input_ids
    seen = {key: pixels[key] for key in ("pixel_values", "image_position_ids")}
    return seen | {"input_ids": ids, "mm_token_type_ids": (ids == PAD).long()}


@torch.inference_mode()
def output_logits(kind: str, given: dict[str, torch.Tensor], output: list[int]) -> torch.Tensor:
    """The model's scores for each output token, given the prompt and the output before it."""
    ids = torch.cat([given["input_ids"], torch.tensor([output[:-1]], dtype=torch.long)], 1)
    types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    seen = {key: value for key, value in given.items() if key in ("pixel_values", "image_position_ids")}
    seen[types] = torch.nn.functional.pad(given[types], (0, len(output) - 1))
    return model(kind)(input_ids=ids, use_cache=False, **seen).logits[0, -len(output) :]

"""A small seeded SmolVLM2 with the real tokenizer and template. A picture is up to 17 tiles of 4 tokens."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, SmolVLMConfig, SmolVLMForConditionalGeneration, SmolVLMProcessor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.models.towers.seeded import seeded
from transom.hub import fetch_model

REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TILE, TILE_ROWS = 64, 4
_BORROWED = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"]
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}


def real_folder() -> Path:
    return fetch_model(REAL, weights=True)


def build(folder: Path) -> SmolVLMForConditionalGeneration:
    """Write it to `folder`, in the published layout, and return it as transformers' model."""
    real = real_folder()
    folder.mkdir(parents=True, exist_ok=True)
    for name in _BORROWED:
        shutil.copyfile(real / name, folder / name)
    config = json.loads((real / "config.json").read_text())
    config["pad_token_id"] = 2
    config["text_config"] |= _LAYERS | {"hidden_size": 64, "num_key_value_heads": 1}
    config["vision_config"] |= _LAYERS | {"hidden_size": 32, "image_size": TILE, "patch_size": 8}
    (folder / "config.json").write_text(json.dumps(config))
    pixels = json.loads((real / "preprocessor_config.json").read_text())
    pixels |= {"size": {"longest_edge": 4 * TILE}, "max_image_size": {"longest_edge": TILE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": TILE_ROWS}))
    with torch.random.fork_rng(devices=[]):
        model = SmolVLMForConditionalGeneration(SmolVLMConfig.from_pretrained(folder)).float().eval()
    tensors = {name: seeded(name, *tensor.shape) for name, tensor in model.state_dict().items()}
    model.load_state_dict(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


class Reference:
    """SmolVLMProcessor's steps. The class cannot be built without torchvision, which its video side needs."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.images = SmolVLMImageProcessorPil.from_pretrained(folder)
        self._names = SimpleNamespace(
            image_seq_len=json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
            fake_image_token="<fake_token_around_image>",
            image_token="<image>",
            global_image_token="<global-img>",
        )

    def image(self, picture, **options) -> tuple[str, torch.Tensor]:
        """A Pillow image's text, and its pixels as [1, tiles, 3, height, width]."""
        inputs = self.images([[picture]], return_row_col_info=True, **options)
        text = SmolVLMProcessor.replace_image_token(self._names, inputs, 0)
        return text, torch.from_numpy(inputs["pixel_values"])

    def video(self, metadata) -> str:
        return SmolVLMProcessor.replace_video_token(self._names, {"video_metadata": [metadata]}, 0)

    def inputs(self, messages, pictures, **options) -> dict[str, torch.Tensor]:
        """For `generate`. The messages have a part {"type": "image"} for each of the pictures."""
        first, *rest = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        ).split("<image>")
        texts, pixels = zip(*(self.image(picture, **options) for picture in pictures), strict=True)
        prompt = first + "".join(text + after for text, after in zip(texts, rest, strict=True))
        ids = self.tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
        return {"input_ids": ids, "pixel_values": torch.cat(pixels, dim=1)}

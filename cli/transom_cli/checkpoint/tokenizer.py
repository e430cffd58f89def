"""A tokenizer whose first 256 ids are the bytes, with what a server needs to chat through it."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from transom.checkpoint.tokenizer import byte_symbols

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
END_OF_TEXT = 256 + SPECIAL_TOKENS.index("<|endoftext|>")
END_OF_TURN = 256 + SPECIAL_TOKENS.index("<|im_end|>")
_MEDIA_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "audio": "<|audio_pad|>",
    "video_start": "<|mimo_video_start|>",
    "video_end": "<|mimo_video_end|>",
    "audio_start": "<|mimo_audio_start|>",
    "audio_end": "<|mimo_audio_end|>",
}
MEDIA_IDS = {role: token for token, role in enumerate(_MEDIA_TOKENS, start=VOCAB_SIZE)}
# What the model is made to prefer, so that its nonsense holds no control codes or broken UTF-8.
READABLE_TOKENS = [*range(ord(" "), ord("~") + 1), END_OF_TURN]

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_files(*, media: bool) -> dict[str, str]:
    tokenizer = Tokenizer(models.BPE(byte_symbols(), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *(_MEDIA_TOKENS.values() if media else ())])
    names = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    # top_k cuts off the unreadable tokens, whose logits are zero.
    generation = {"eos_token_id": [END_OF_TEXT, END_OF_TURN], "do_sample": True, "top_k": 32}
    return {
        "tokenizer.json": tokenizer.to_str(pretty=True),
        "tokenizer_config.json": json.dumps(names | {"chat_template": _TEMPLATE}, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
    }

"""Turns prompts and conversations into token ids."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from transom.errors import SetupError
from transom.models.source import BPE_FILES
from transom.spec import ModelSpec
from transom.wire.media import Inspected, Media
from transom_router.errors import ApiError
from transom_router.schemas import ChatPrompt, read_defaults
from transom_router.splice import Run, Splicer
from transom_router.template import compile_template, read_optional_json, template_source


class Vocabulary:
    """Encoding releases the GIL, so call it from a thread."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.size = spec.vocab_size
        settings = read_optional_json(folder / "special_tokens_map.json")
        settings |= read_optional_json(folder / "tokenizer_config.json")
        named = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._tokenizer, self._literal_tokenizer = (
            _load_tokenizer(folder, named),
            _load_tokenizer(folder, named),
        )
        self._literal_tokenizer.encode_special_tokens = True
        _never_prepend(self._literal_tokenizer.pre_tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_ids = {token.content: number for number, token in added.items() if token.special}
        spellings = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

        source = template_source(folder)
        self._template = compile_template(source, named) if source else None

        self.defaults = read_defaults(
            read_optional_json(folder / "generation_config.json"), "generation_config"
        )
        ends = [self._tokenizer.token_to_id(named.get("eos_token", ""))]
        for config in (
            self.defaults,
            read_defaults({"eos_token_id": spec.config.get("eos_token_id")}, "config"),
        ):
            listed = config.eos_token_id
            ends += listed if isinstance(listed, list) else [listed]
        self.end_ids = frozenset(end for end in ends if end is not None and 0 <= end < self.size)

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=not keep_special)
        return text

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise ApiError(400, f"{param}: token ids must be from 0 to {self.size - 1}", param=param)

    def encode(self, text: str, context: int, *, add_special_tokens: bool) -> list[int]:
        self._check_length(text, context)
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return ids

    def encode_chat(
        self, chat: ChatPrompt, context: int, inspected: Mapping[str, Inspected] | None = None
    ) -> tuple[list[int], list[Media]]:
        """Only the template and media can produce special tokens. Their spellings in a message stay text."""
        marker = f"\ue000{secrets.token_hex(8)}"
        hidden: dict[str, str] = {}

        def hide(found: re.Match[str]) -> str:
            return hidden.setdefault(found[0], f"{marker}{len(hidden)}\ue000")

        splicer = Splicer(chat, inspected or {})
        messages = [dict(message) | {"content": splicer.mark(message.content)} for message in chat.messages]
        for message in messages:
            message["role"] = "system" if message["role"] == "developer" else message["role"]
        variables = {"tools": None, "documents": None} | chat.chat_template_kwargs
        variables |= {"messages": messages, "add_generation_prompt": chat.add_generation_prompt}
        text = self._render(_map_strings(variables, lambda string: self._special.sub(hide, string)))
        if not (hidden or inspected):
            return self.encode(text, context, add_special_tokens=False), []

        texts, between = self._split(splicer.splice(text))
        for spelling, placeholder in hidden.items():
            texts = [piece.replace(placeholder, spelling) for piece in texts]
        self._check_length("".join(texts), context)
        encoded = self._literal_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ids: list[int] = encoded[0].ids
        if not self._special.search(texts[0]):
            ids = self.encode(texts[0], context, add_special_tokens=False)
        for part, encoding in zip(between, encoded[1:], strict=True):
            ids += [part] if isinstance(part, int) else splicer.place(part, len(ids))
            ids += encoding.ids
        return ids, splicer.media()

    def _split(self, parts: Iterable[str | int | Run]) -> tuple[list[str], list[int | Run]]:
        """Plain texts, and the special token or the run of pads that stands between each two."""
        texts, between = [""], list[int | Run]()
        for part in parts:
            if isinstance(part, str):
                first, *rest = self._special.split(part)
                texts[-1] += first
                between += map(self._special_ids.__getitem__, rest[::2])
                texts += rest[1::2]
            else:
                between.append(part)
                texts.append("")
        return texts, between

    def _render(self, variables: dict[str, Any]) -> str:
        if self._template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", param="messages")
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and fails on odd messages in any way
            raise ApiError(
                400, f"the chat template refused the messages: {error}", param="messages"
            ) from error

    def _check_length(self, text: str, context: int) -> None:
        """Refuse what cannot fit however it is split, before spending time on it."""
        if len(text) > context * self._longest_token:
            message = (
                f"the prompt has {len(text)} characters, far over the maximum context of {context} tokens"
            )
            raise ApiError(400, message, code="context_length_exceeded")


def _never_prepend(splitter: Any) -> None:
    """Pieces are encoded apart, and only a text's first may get the leading space of SentencePiece."""
    parts: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
    for part in parts:
        if isinstance(part, pre_tokenizers.Metaspace) and part.prepend_scheme == "first":
            part.prepend_scheme = "never"


def _load_tokenizer(folder: Path, special: dict[str, str]) -> Tokenizer:
    path, (vocab, merges) = folder / "tokenizer.json", (folder / name for name in BPE_FILES)
    try:
        if path.exists() or not vocab.exists():
            tokenizer = Tokenizer.from_file(str(path))
        else:
            path, tokenizer = vocab, Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            tokenizer.add_special_tokens(list(special.values()))
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"cannot read {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value

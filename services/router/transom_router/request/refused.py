"""Fields that would change an answer. A body that does not read one refuses it, whichever API it is from."""

from typing import Any, ClassVar

from pydantic import model_validator

from transom_router.errors import ApiError
from transom_router.request.base import Body, Unsupported


def _any_value(names: str) -> Unsupported:
    return dict.fromkeys(names.split(), ())


def _unless(value: object, names: str) -> Unsupported:
    return dict.fromkeys(names.split(), (value,))


CHANGE_THE_PROMPT: Unsupported = {
    **_any_value("chat_template input_ids prompt_embeds truncate_prompt_tokens task"),
    **_any_value("max_dynamic_patch min_dynamic_patch"),
    **_unless([], "functions documents mcp_servers tools"),
    **_unless({}, "mm_processor_kwargs media_io_kwargs images_config video_config"),
    **_unless("", "system instructions suffix"),
    **_unless(False, "add_special_tokens continue_final_message use_audio_in_video"),
    "add_generation_prompt": (True,),
}
CHANGE_THE_ANSWER: Unsupported = {
    **CHANGE_THE_PROMPT,
    # OpenAI's and Anthropic's
    **_any_value("messages input prompt audio web_search_options container output_format"),
    **_any_value("max_tokens max_completion_tokens max_output_tokens"),
    **_unless([], "stop stop_sequences"),
    **_unless(False, "background echo logprobs"),
    **_unless(1, "n best_of"),
    **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
    "parallel_tool_calls": (True,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "moderation": ("",),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "background_options": ({}, {"completion_window": "soonest"}),
    "resumption": ({"type": "disabled"},),
    # vLLM's and SGLang's
    **_any_value("guided_choice guided_grammar guided_json guided_regex structural_tag"),
    **_any_value("allowed_token_ids prompt_logprobs logprob_token_ids repetition_detection"),
    **_any_value("lora_path custom_logit_processor watermark"),
    **_unless("", "grammar json_schema regex ebnf stop_regex extra_key"),
    **_unless([], "bad_words logits_processors"),
    **_unless({}, "structured_outputs vllm_xargs custom_params"),
    **_unless(False, "use_beam_search include_stop_str_in_output no_stop_trim watermarking enable_thinking"),
    **_unless(False, "return_tokens_as_token_ids return_hidden_states return_routed_experts"),
    **_unless(True, "include_reasoning separate_reasoning skip_special_tokens"),
    # transformers' and llama.cpp's
    **_any_value("max_new_tokens"),
    **_unless(1, "length_penalty num_beams repeat_penalty typical_p"),
    **_unless(0, "no_repeat_ngram_size top_a mirostat dry_multiplier xtc_probability"),
    "do_sample": (True,),
    "n_predict": (-1,),
}
_NEED_STATE = ("previous_response_id", "conversation", "thread", "compaction", "session_params")


class WholeBody(Body):
    refused: ClassVar[Unsupported] = CHANGE_THE_PROMPT

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.unsupported = {
            name: values for name, values in cls.refused.items() if name not in cls.model_fields
        }

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, fields: Any) -> Any:
        """A thread may be begun: like `store`, that changes only what a later request can leave out."""
        for name in _NEED_STATE if isinstance(fields, dict) else ():
            if fields.get(name) is not None and (name, fields[name]) != ("thread", {"type": "create"}):
                message = f"{name} is not supported: no conversation is kept or summarised here"
                message += ", so send the whole history with each request"
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return fields

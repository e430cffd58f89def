"""SmolLM2 with schemas, tools and log probabilities."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.stack import wait_for
from tests.services.server import cached, ids

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("smollm_server")]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["cook", "pilot", "poet"]},
        "pets": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 2},
    },
    "required": ["name", "age", "role", "pets"],
    "additionalProperties": False,
}
ASKING, REQUESTS = "Invent a person, in JSON.", 8
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}}


@pytest.fixture(scope="module")
def server(smollm_server):
    return smollm_server


def ask(server, seed, **options):
    return server.chat(ASKING, 400, {"ignore_eos": False}, temperature=1, seed=seed, timeout=600, **options)


def test_every_sampled_answer_is_valid_also_when_its_decoder_is_killed(server):
    def read(seed):
        for chunk in ask(server, seed, stream=True, stream_options={"include_usage": True}, **FORMAT):
            streams[seed].append(chunk)

    streams = [[] for _ in range(REQUESTS)]
    with ThreadPoolExecutor(REQUESTS) as threads:
        calm = list(threads.map(lambda seed: ask(server, seed, **FORMAT).choices[0], range(REQUESTS)))
        readers = threads.map(read, range(REQUESTS))
        wait_for(lambda: sum(len(chunks) > 3 for chunks in streams) > REQUESTS / 2)
        psutil.Process(max(server.workers("decode"), key=lambda worker: worker["running"])["pid"]).kill()
        list(readers)
    for choice, (*chunks, _) in zip(calm, streams, strict=True):
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert choice.finish_reason == chunks[-1].choices[0].finish_reason == "stop"
        jsonschema.validate(json.loads(text), SCHEMA)
        assert text == choice.message.content
    moved = sum(chunks[-1].kv_report["migrations"] > 0 for chunks in streams)
    print(f"{REQUESTS} valid, {len({choice.message.content for choice in calm})} different, {moved} moved")
    assert moved
    server.wait_until_idle()


def test_a_model_whose_template_has_no_tools_can_be_made_to_call_one(server):
    tools = [{"type": "function", "function": {"name": "hire", "parameters": SCHEMA}}]
    [choice] = ask(server, 0, tools=tools, tool_choice="required", parallel_tool_calls=False).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("hire", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert (
        ask(server, 0, response_format={"type": "json_object"}, stop=":").choices[0].message.content[0] == "{"
    )


def test_other_servers_formats_and_a_set(server):
    def say(**fields):
        return server.chat("Is water wet?", 60, fields | {"ignore_eos": False}).choices[0].message.content

    assert say(structured_outputs={"choice": ["yes", "no"]}) in ("yes", "no")
    assert re.fullmatch("[0-9]{3}", say(regex="[0-9]{3}"))
    completed = server.complete("One, two,", 8, {"ebnf": 'root ::= " three" | " four"', "ignore_eos": False})
    assert completed.choices[0].text in (" three", " four")
    tags = {"type": "array", "items": {"enum": ["wet", "dry"]}, "uniqueItems": True, "minItems": 2}
    assert sorted(json.loads(say(response_format={"type": "json_schema", "schema": tags}))) == ["dry", "wet"]
    with pytest.raises(openai.BadRequestError, match=r"regex.*unclosed character class"):
        say(regex="[0-9")


@torch.inference_mode()
def test_logprobs_match_transformers(server, smollm_folder):
    model = AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    tokenizer, errors = AutoTokenizer.from_pretrained(smollm_folder), []

    def compare(tokens, logprobs, tops):
        lines = model(torch.tensor([tokens])).logits[0, -len(logprobs) - 1 : -1].log_softmax(-1)
        own = lines[range(len(lines)), tokens[-len(logprobs) :]]
        errors.append((own - torch.tensor(logprobs)).abs().max().item())
        errors.append(
            (lines.topk(2).values - torch.tensor([sorted(top)[:-3:-1] for top in tops])).abs().max().item()
        )

    answer = server.chat("Say 한국어🙂", 16, temperature=1.5, seed=0, logprobs=True, top_logprobs=2)
    entries = answer.choices[0].logprobs.content
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say 한국어🙂"}], add_generation_prompt=True, return_dict=False
    )
    compare(
        prompt + ids(answer),
        [e.logprob for e in entries],
        [[t.logprob for t in e.top_logprobs] for e in entries],
    )
    assert bytes(b for e in entries for b in e.bytes).decode(errors="replace") == tokenizer.decode(
        ids(answer)
    )

    prompt = tokenizer.encode(text := "The 한국어 word for sea is 바다. " * 8)
    server.complete(prompt, 1)
    for given, tokens in ((prompt, 1), (text, 0)):  # as lm-evaluation-harness asks
        scored = server.complete(given, tokens, {"prompt_logprobs": 0}, echo=True, logprobs=2)
        [choice] = scored.choices
        columns = choice.logprobs
        assert (
            choice.text.startswith(text) and cached(scored) == 0 and scored.usage.completion_tokens == tokens
        )
        assert columns.token_logprobs[0] is columns.top_logprobs[0] is choice.prompt_logprobs[0] is None
        compare(
            prompt + ids(scored),
            columns.token_logprobs[1:],
            [top.values() for top in columns.top_logprobs[1:]],
        )
        assert choice.prompt_logprobs[5][str(prompt[5])]["logprob"] == columns.token_logprobs[5]
        whole = [
            (t, at) for t, at in zip(columns.tokens, columns.text_offset, strict=True) if t[:6] != "bytes:"
        ]
        assert all(choice.text.startswith(token, at) for token, at in whole[: len(whole) - tokens])
    print(f"largest difference: {max(errors):.1e}")
    assert max(errors) < 1e-3

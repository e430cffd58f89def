"""One stream in each API, read by its official client. Each gives its text and its count of tokens."""

HELLO, TOKENS = [{"role": "user", "content": "Hello"}], 12
_SAME = {"ignore_eos": True, "temperature": 0}


def chat(openai, _, model):
    usage = {"include_usage": True}
    with openai.chat.completions.stream(
        model=model, messages=HELLO, max_tokens=TOKENS, stream_options=usage, extra_body=_SAME
    ) as stream:
        answer = stream.until_done().current_completion_snapshot
    return answer.choices[0].message.content, answer.usage.completion_tokens


def completions(openai, _, model):
    usage = {"include_usage": True}
    *chunks, last = openai.completions.create(
        model=model, prompt="Hello", max_tokens=TOKENS, stream=True, stream_options=usage, extra_body=_SAME
    )
    return "".join(chunk.choices[0].text for chunk in chunks), last.usage.completion_tokens


def responses(openai, _, model):
    with openai.responses.stream(
        model=model, input="Hello", max_output_tokens=TOKENS, extra_body=_SAME
    ) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events[-1].response.output_text, events[-1].response.usage.output_tokens


def messages(_, anthropic, model):
    with anthropic.messages.stream(
        model=model, messages=HELLO, max_tokens=TOKENS, extra_body=_SAME
    ) as stream:
        answer = stream.get_final_message()
    return "".join(block.text for block in answer.content if block.type == "text"), answer.usage.output_tokens


STREAMS = (chat, completions, responses, messages)

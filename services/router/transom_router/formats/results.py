"""Pairs tool results with their calls, for templates that name the function in a result."""

from collections.abc import Iterator, Sequence

from transom_router.request.base import Json

Answered = tuple[Json, Json | None]  # a call, and its result


def with_results(messages: Sequence[Json]) -> Iterator[tuple[Json, list[Answered]]]:
    """Each message, with its calls. A result is paired by its id, or else by its order.

    One without a call, as in a history that a client has cut, becomes the user's text.
    """
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] != "tool":
            turns.append((message, []))
        elif turns:
            turns[-1][1].append(message)
        else:
            turns.append((_as_user(message), []))
    for message, results in turns:
        calls = message.get("tool_calls", [])
        places = {call["id"]: place for place, call in reversed([*enumerate(calls)])}
        paired, others = dict[int, Json](), list[Json]()
        for result in results:
            if (place := places.pop(result.get("tool_call_id"), None)) is None:
                others.append(result)
            else:
                paired[place] = result
        left = iter(others)
        yield message, [(call, paired.get(place) or next(left, None)) for place, call in enumerate(calls)]
        yield from ((_as_user(result), []) for result in left)


def with_named_results(messages: Sequence[Json]) -> list[Json]:
    """Clients leave ids out or repeat them, so calls are numbered anew."""
    named: list[Json] = []
    for message, answered in with_results(messages):
        calls: list[Json] = [
            call | {"id": f"{len(named)}.{place}"} for place, (call, _) in enumerate(answered)
        ]
        named.append(message | {"tool_calls": calls} if calls else message)
        named += [
            result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            for call, (_, result) in zip(calls, answered, strict=True)
            if result
        ]
    return named


def _as_user(result: Json) -> Json:
    return {"role": "user", "content": result["content"]}

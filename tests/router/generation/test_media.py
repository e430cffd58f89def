"""Parts as clients spell them, and the choice of an encoder."""

import json
import random
from base64 import b64encode, encodebytes, urlsafe_b64encode
from collections import Counter
from urllib.parse import quote

import pytest

from transom.errors import MediaError
from transom.wire.media import MediaOptions
from transom_router.errors import ApiError
from transom_router.fleet.encoders import Encoder, pick
from transom_router.fleet.worker import Worker
from transom_router.generation.inline_media import decode_inline
from transom_router.request.base import parse_body
from transom_router.request.chat import ChatBody
from transom_router.request.parts import read_part

DATA = bytes(range(256)) * 2
BASE64 = b64encode(DATA).decode()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f" DATA:text/plain;charset=utf-8;BASE64, {BASE64}\n",
        f"data:;base64,{encodebytes(DATA).decode()}".replace("\n", "\r\n"),
        f"data:image/jpg;base64,{urlsafe_b64encode(DATA).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(BASE64, safe='')}",
        f"data:image/png,{quote(DATA)}",
    ],
)
def test_every_spelling_of_a_data_url_gives_the_same_bytes(url):
    spellings = [{"type": "image_url", "image_url": url}, {"type": "video_url", "video_url": {"url": url}}]
    spellings += [
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}} for data in (url, BASE64)
    ]
    assert [b"".join(decode_inline(read_part(part))) for part in spellings] == [DATA] * 4


@pytest.mark.parametrize(
    ("url", "cause"),
    [("/tmp/a.png", "http, https or data"), ("data:image/png", "comma"), ("data:;base64,a!é", "base64")],
)
def test_a_bad_source_names_its_cause(url, cause):
    with pytest.raises(MediaError, match=cause):
        b"".join(decode_inline(read_part({"type": "image_url", "image_url": url})))


def test_options_may_stand_beside_the_url_or_within_it():
    inside = {"type": "video_url", "video_url": {"url": "HTTP://a/b", "fps": 2, "detail": "low"}}
    beside = {
        "type": "video_url",
        "video_url": "HTTP://a/b",
        "fps": 2.0,
        "detail": "low",
        "media_resolution": None,
    }
    assert {(read_part(p).options, read_part(p).url) for p in (inside, beside)} == {
        (MediaOptions(2.0, True), "HTTP://a/b")
    }


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "text"}, "this one has type 'text'"),
        ({"type": ["image_url"]}, "a part must be"),
        ({"type": "image_url", "image_url": {}}, "needs image_url.url"),
        ({"type": "video_url", "video_url": "http://a", "fps": 0}, "fps must be"),
        ({"type": "image_url", "image_url": {"url": "http://a", "detail": []}}, "detail must be"),
    ],
)
def test_a_bad_part_is_named_by_its_place(part, cause):
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}, part]}]}
    with pytest.raises(ApiError, match=cause) as refusal:
        parse_body(ChatBody, json.dumps(body).encode())
    assert refusal.value.param == "messages.0.content.1"


def encoders(count):
    return [Encoder(Worker("encoder", f"http://encoder-{i}", None), str(i), "") for i in range(count)]


def test_a_new_encoder_takes_only_its_share_of_the_items():
    digests, five = [random.Random(seed).randbytes(32) for seed in range(2000)], encoders(5)
    moves = Counter((pick(five[:4], digest).address, pick(five, digest).address) for digest in digests)
    assert all(after in (before, "4") for before, after in moves)
    assert 300 < sum(count for (_, after), count in moves.items() if after == "4") < 500


def test_a_popular_item_spills_over_only_under_load():
    four, chosen = encoders(4), []
    for _ in range(100):
        chosen.append(pick(four, b"popular"))
        chosen[-1].worker.items += 1
    assert len({encoder.address for encoder in chosen[:4]}) == 1
    assert max(encoder.worker.items for encoder in four) == 32

"""Clients that never pause, never retry, and know what each answer must be."""

import base64
import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from benchmarks.stack import wait_for

_CLIENTS, _PROMPTS = 6, 8


def picture(seed):
    file = io.BytesIO()
    Image.frombytes("RGB", (64, 64), random.Random(seed).randbytes(3 * 64 * 64)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(client, number, salt=""):
    """Greedy for even numbers and seeded for odd ones. Every fourth has a picture."""
    words = random.Random(number)
    text = " ".join(words.choices(["window", "page", "lease", "rank", "tier"], k=words.randrange(10, 60)))
    content = [{"type": "text", "text": text}, *([picture(number)] if number % 4 == 3 else [])]
    stream = client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": content}],
        max_tokens=24 * (1 + number % 5),
        temperature=number % 2,
        seed=number,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"return_token_ids": True, "ignore_eos": True, "cache_salt": salt},
    )
    tokens = []
    for chunk in stream:
        tokens += [token for choice in chunk.choices for token in getattr(choice, "token_ids", None) or ()]
    return tokens, chunk.kv_report


class Load:
    def __init__(self, release):
        self._release, self._stop = release, threading.Event()
        with release.client() as client:
            self._expected = [ask(client, number)[0] for number in range(_PROMPTS)]
        assert len(set(map(tuple, self._expected))) == _PROMPTS
        self._reports, self._faults = [], []

    def __enter__(self):
        self._threads = ThreadPoolExecutor(_CLIENTS)
        for number in range(_CLIENTS):
            self._threads.submit(self._keep_asking, number)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        moved = sum(report["migrations"] > 0 for report in self._reports)
        print(f"\n{len(self._reports)} answers, {moved} moved, {len(self._faults)} failed or changed")
        assert self._faults == []

    def check(self):
        """More answers have come, and none so far was wrong."""
        target = len(self._reports) + 2 * _CLIENTS
        wait_for(lambda: len(self._reports) >= target or self._faults, 120)
        faults, self._faults[:] = self._faults[:], []
        assert faults == []

    def _keep_asking(self, seed):
        choices = random.Random(seed)
        with self._release.client() as client:
            while not self._stop.is_set():
                number = choices.randrange(_PROMPTS)
                try:  # half of them hit the cache
                    tokens, report = ask(client, number, choices.choice(["", str(time.time_ns())]))
                except Exception as error:
                    self._faults.append(f"{time.strftime('%X')} {error!r} from {error.__cause__!r}")
                    time.sleep(0.5)
                else:
                    self._reports.append(report)
                    if tokens != self._expected[number]:
                        self._faults.append(f"answer {number} changed: {report}")

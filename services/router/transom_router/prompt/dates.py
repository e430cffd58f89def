"""Some templates write today's date at a prompt's start, so midnight would spoil every conversation's cache.

So a follow-up is rendered at the time when its conversation began.
"""

import hashlib
import json
import threading
from collections import OrderedDict
from datetime import datetime, timedelta

from transom_router.request.chat import ChatPrompt

_MOST_CONVERSATIONS = 16_384
_LONGEST_PAUSE = timedelta(hours=6)  # after it, the right date is worth more than what is left in the cache


class Dates:
    def __init__(self) -> None:
        self._times: OrderedDict[bytes, tuple[datetime, datetime]] = OrderedDict()  # first and last turns
        self._lock = threading.Lock()

    def steady(self, chat: ChatPrompt, salt: str, now: datetime) -> datetime:
        key = hashlib.sha256(json.dumps([salt, chat.opening_texts]).encode()).digest()
        with self._lock:
            began, last = self._times.pop(key, (now, now))
            if not chat.is_follow_up or now - last > _LONGEST_PAUSE:
                began = now
            self._times[key] = began, now
            if len(self._times) > _MOST_CONVERSATIONS:
                self._times.popitem(last=False)
        return began

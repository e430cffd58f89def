"""Some clients and gateways keep tools in hash maps, and list them in another order at each turn.

Tools stand at a prompt's start, so that would spoil all of its cache. Sorting them would change every other
client's prompt. So only a follow-up is put in the order that its conversation began with.
"""

import hashlib
import json
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from transom_router.request.chat import ChatPrompt

_MOST_CONVERSATIONS, _MOST_KEYS = 2048, 16_384


class ToolOrders:
    def __init__(self) -> None:
        self._orders: OrderedDict[bytes, array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def steady(self, chat: ChatPrompt, salt: str) -> None:
        tools = {tool.name: tool for tool in chat.toolbox.listed}
        if not tools or len(tools) < len(chat.toolbox.listed):
            return
        schemas = {name: tool.parameters for name, tool in tools.items()}
        if len(given := array("I", islice(_ranks(schemas), _MOST_KEYS))) == _MOST_KEYS:
            return
        key = hashlib.sha256(
            json.dumps([salt, chat.opening_texts, schemas], sort_keys=True).encode()
        ).digest()
        with self._lock:
            known = self._orders.pop(key, given)
            order = self._orders[key] = known if chat.is_follow_up else given
            if len(self._orders) > _MOST_CONVERSATIONS:
                self._orders.popitem(last=False)
        if order != given:
            chat.toolbox.listed = [
                tools[name].model_copy(update={"parameters": schema} if schema else {})
                for name, schema in _arranged(schemas, iter(order)).items()
            ]


def _ranks(value: Any) -> Iterator[int]:
    """Where each key of each object would stand if they were sorted."""
    if isinstance(value, dict):
        ranks = {key: rank for rank, key in enumerate(sorted(value))}
        yield from map(ranks.__getitem__, value)
        value = [value[key] for key in ranks]
    for item in value if isinstance(value, list) else ():
        yield from _ranks(item)


def _arranged(value: Any, ranks: Iterator[int]) -> Any:
    if isinstance(value, dict):
        keys, order = sorted(value), list(islice(ranks, len(value)))
        items = [(key, _arranged(value[key], ranks)) for key in keys]
        return dict(items[rank] for rank in order)
    return [_arranged(item, ranks) for item in value] if isinstance(value, list) else value

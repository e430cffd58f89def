"""Made-up chat, for when there is no trace."""

import random

import numpy as np

from transom_cli.bench.settings import ConversationSettings
from transom_cli.bench.traces import Session, Turn
from transom_cli.bench.workload import FIRST_TOKEN

# One for each kind of token. Tokenizers spell each as one token, so lengths carry over to text.
WORDS = """
air area art back bank bed bird blue boat body book box boy car case cat child city class cloud cold
cup day desk dog door dream drink earth east end eye face fact farm field fire fish floor food foot forest
friend game garden girl glass gold grass green group hair hand head heart hill home horse hour house ice
idea island job key king lake land law leaf life light line list map market milk money moon music name
night north note ocean oil page paper park people place plan plant point power rain red river road rock room
salt sand school sea ship sky snow song sound star stone story street sun table team time town tree wall
water wind window wood word world year
""".split()  # noqa: SIM905


def make_conversations(settings: ConversationSettings) -> list[Session]:
    """A turn's tokens are the system message and the user's messages. The answers come from the server."""
    sessions, rng = [], random.Random(0)
    system, message = settings.system_tokens, settings.message_tokens
    for number in range(1, settings.conversations + 1):
        blocks = np.repeat(np.array([0, number], np.uint64), [system, settings.turns * message])
        lengths = range(system + message, len(blocks) + 1, message)
        pauses = {n: settings.think_time * rng.expovariate(1) for n in lengths}
        sessions.append(
            Session(0, [Turn(n, settings.answer_tokens, blocks[:n], 1, pauses[n]) for n in lengths])
        )
    return sessions


def as_words(tokens: list[int]) -> str:
    return " ".join(WORDS[token - FIRST_TOKEN] for token in tokens)

"""Stands in for a model under a grammar, in each form of call."""

import random

import numpy as np
import pytest

from transom.checkpoint.grammar import GrammarCompiler
from transom.families import read_spec
from transom.wire.messages import Ticket, Tokens
from transom_router.formats.outputs.mimo import Mimo
from transom_router.formats.outputs.muse import Muse
from transom_router.prompt.chat import ChatEncoder
from transom_router.prompt.prepare import Preparer
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.base import validate
from transom_router.request.chat import ChatBody


class Model:
    def __init__(self, folder):
        self.vocabulary = Vocabulary(folder, read_spec(folder))
        self.preparer = Preparer(self.vocabulary, ChatEncoder(folder, self.vocabulary))
        self.writes_xml = isinstance(self.vocabulary.format, Mimo)
        self.compiler = GrammarCompiler(folder)
        tag = "</atem:parameter>" if isinstance(self.vocabulary.format, Muse) else "</parameter>"
        self.closers = self.vocabulary.encode_literally([tag, '"', "]", "}", "@", ":", "."], 99)

    def body(self, **fields):
        return validate(ChatBody, {"messages": [{"role": "user", "content": "Hi"}]} | fields)

    def begin(self, **fields):
        [choice] = self.preparer.chat(self.body(**fields), "", 9999, {})
        return choice, self.compiler.compile(choice.grammar)

    def wander(self, seed, **fields):
        """Random allowed tokens, with markers, closers and the end made likely."""
        (choice, matcher), rng, tokens = self.begin(**fields), random.Random(seed), []
        while not (matcher.is_accepting() and rng.random() < 0.7):
            closer = rng.choice(self.closers)
            if rng.random() < 0.5 and matcher.validate_tokens(closer) == len(closer):
                assert matcher.consume_tokens(closer)
                tokens += closer
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: self.compiler.known_tokens]).tolist()
            markers = [token for token in self.vocabulary.markers.ids.values() if token in allowed]
            if allowed:
                tokens.append(rng.choice(markers if markers and rng.random() < 0.3 else allowed))
                assert matcher.consume_token(tokens[-1])
            assert not matcher.is_error() and len(tokens) < 5000
        return choice.extend(Tokens(Ticket("", 0), tokens, "stop"))

    def allows(self, output, **fields):
        return self.matches(self.begin(**fields)[0].grammar, output)

    def matches(self, grammar, output):
        matcher = self.compiler.compile(grammar)
        tokens = self.vocabulary.encode(output, 9999, add_special_tokens=False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.fixture(scope="module")
def xml(agent_folder):
    return Model(agent_folder)


@pytest.fixture(scope="module", params=["agent_folder", "mimo_folder"], ids=["xml", "json"])
def model(request):
    return Model(request.getfixturevalue(request.param))

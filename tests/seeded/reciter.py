"""A model that recites whichever of its scripts a request's sampling fields choose, whatever the prompt.

Each stretch between a script's markers is one token. The weights know only which tokens may follow which.
Among those, falling biases put the earliest first, and a frequency penalty drops each that has been used up.
"""

import json
import re
from itertools import pairwise

from tokenizers import pre_tokenizers

from tests.seeded import dialects, small_mimo

_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


class Reciter:
    def __init__(self, folder, dialect, scripts):
        model = small_mimo.build_model(pattern=[0, 1], vocab_size=dialects.VOCAB_SIZE)
        self.folder = dialects.dress(small_mimo.save(model, folder), dialect)
        self.scripts = self._tokenise(scripts)
        pairs = {pair for tokens in self.scripts.values() for pair in pairwise([None, *tokens])}
        places = {token: place for place, token in enumerate(dict.fromkeys([None, *(a for a, _ in pairs)]))}
        weights = model.state_dict()
        for name, tensor in weights.items():
            tensor.fill_("norm" in name)
        embedding = weights["model.embed_tokens.weight"]
        for token in range(len(embedding)):
            embedding[token, places.get(token, 0)] = 8
        for before, after in pairs:
            weights["lm_head.weight"][after, places[before]] = 25
        model.save_pretrained(folder)

    def fields(self, script):
        tokens = self.scripts[script]
        biases = {token: 48 + 2 * tokens.count(token) - place / 32 for place, token in enumerate(tokens)}
        return {"logit_bias": biases, "frequency_penalty": 2, "temperature": 0}

    def _tokenise(self, scripts):
        """No merge leads to a stretch's token, so prompts stay bytes."""
        tokenizer = json.loads((file := self.folder / "tokenizer.json").read_text())
        vocab = tokenizer["model"]["vocab"]
        vocab |= (markers := {token["content"]: token["id"] for token in tokenizer["added_tokens"]})
        splitter = re.compile(f"({'|'.join(map(re.escape, markers))})")

        def token(text):
            return vocab.setdefault(
                text if text in markers else _BYTES.pre_tokenize_str(text)[0][0], len(vocab)
            )

        tokenised = {script: [token(text) for text in splitter.split(script) if text] for script in scripts}
        file.write_text(json.dumps(tokenizer))
        return tokenised

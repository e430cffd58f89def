"""transformers as the judge of greedy output."""

import random

import torch

TIE = 1e-4


def random_tokens(count, seed, vocab_size=256):
    return random.Random(seed).choices(range(vocab_size), k=count)


@torch.inference_mode()
def output_logits(model, prompt, output):
    """The model's scores for each output token, given all the tokens before it."""
    tokens = torch.tensor([[*prompt, *output[:-1]]])
    return model(tokens, logits_to_keep=len(output), use_cache=False).logits[0].float()


def shortfalls(logits, output):
    return logits.amax(dim=-1) - logits[range(len(output)), list(output)]


def assert_greedy(model, prompt, output, length=64):
    """If each token is the model's best after those before it, the whole is the model's greedy output."""
    assert len(output) == length
    missed = shortfalls(output_logits(model, prompt, output), output)
    assert missed.max() <= TIE, f"token {missed.argmax()} scores {missed.max():.4f} below the best"

"""Says why a route that clients know from other servers is not here."""

import re

_NO_STATE = "nothing is stored, so send the whole history with each request"
_REASONS = {
    "embed(dings?)?|pooling": "text embeddings are not served",
    "rerank|score|classify": "reranking and classifying are not served",
    "audio|realtime": "speech is not served; a model that takes audio reads it in a chat",
    "images|videos": "making images and video is not served",
    "moderations": "moderation is not served",
    "files|uploads|vector_stores": "files are not stored, so send each within its request",
    "(messages/)?batches": "batches are not served, so send each request by itself",
    "responses/compact": "compaction is not served, so the client must summarise its own history",
    "responses/.+|conversations|threads|assistants": _NO_STATE,
    "fine_tuning": "fine-tuning is not served",
    "chat/completions|completions|responses|models": "OpenAI's clients need a base URL that ends in one /v1",
    "messages": "Anthropic's clients need a base URL without /v1",
}


def why_unserved(path: str) -> str:
    for names, reason in _REASONS.items():
        if re.match(rf"(/anthropic|/api)?(/v\d)*/({names})(/|$)", path):
            return reason
    return "no such route is served; /openapi.json lists those that are"

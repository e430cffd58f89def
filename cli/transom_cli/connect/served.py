"""What a server says about its model."""

import httpx
import msgspec

from transom.errors import SetupError
from transom_cli.bench.settings import Target

_LONGEST_ANSWER = 32_000  # what the agents ask for by default


class ServedModel(msgspec.Struct, frozen=True):
    name: str = msgspec.field(name="id")
    context: int = msgspec.field(name="max_model_len")
    input_modalities: tuple[str, ...] = ("text",)
    supports_reasoning: bool = False

    @property
    def output(self) -> int:
        """An agent compacts its history to keep this many tokens free for an answer."""
        return min(_LONGEST_ANSWER, self.context // 4)


def ask_for_model(target: Target) -> ServedModel:
    url = f"{target.base_url}/models"
    try:
        response = httpx.get(url, headers=target.headers, timeout=10, trust_env=target.may_use_proxy)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"cannot talk to {target.base_url} ({error}). Is 'transom serve' running?") from None
    if response.status_code in (401, 403):
        problem = "refused the key" if target.key else "needs a key"
        raise SetupError(f"{target.base_url} {problem}. Set TRANSOM_API_KEY or --api-key to one of its keys.")
    if not response.is_success:
        raise SetupError(f"{url} answered {response.status_code}")
    try:
        model = msgspec.convert(response.json()["data"][0], ServedModel)
    except (ValueError, LookupError, TypeError, msgspec.ValidationError):
        raise SetupError(f"{url} lists no model with a max_model_len. Is it a Transom server?") from None
    if not (model.name and model.name.isprintable()):
        raise SetupError(f"an agent cannot ask for a model named {model.name!a}. Set --served-model-name.")
    return model

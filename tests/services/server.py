"""A running stack, as a test sees it."""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stack import Stack, wait_for

SMALL = ("--page-size=8", "--chunk-size=64", "--dtype=float32", "--local-prefill-tokens=0")


class Server(Stack):
    def __init__(self, model, *flags, **variables):
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TRANSOM_", "TRITON_INTERPRET"))
        }
        super().__init__(model, *flags, env=inherited | variables)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def complete(self, prompt, max_tokens=64, extra=None, **options):
        extra_body = {"return_token_ids": True, "ignore_eos": True} | (extra or {})
        options = {"temperature": 0, "max_tokens": max_tokens, "extra_body": extra_body} | options
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def complete_all(self, prompts, **options):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self.complete(prompt, **options), prompts))

    def metric(self, name, url=None, **labels):
        text = httpx.get(f"{url or self.url}/metrics", trust_env=False).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        [value] = [
            s.value for s in samples if s.name == f"transom_{name}" and labels.items() <= s.labels.items()
        ]
        return value

    def wait_until_idle(self):
        """Every worker is ready, and no page is pinned or in quarantine."""

        def idle(worker):
            held = sum(pool["pinned"] + pool["quarantined"] for pool in worker["pools"].values())
            return worker["ready"] and not (worker["running"] or worker["waiting"] or held)

        wait_for(lambda: all(map(idle, self.workers())))


def engine_of(worker):
    [engine] = psutil.Process(worker["pid"]).children()
    return engine


def ids(response):
    return response.choices[0].token_ids


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens

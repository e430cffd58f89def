"""A running stack, as a test sees it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gpu.packages import ROOT
from benchmarks.stack import Stack, free_port, wait_for

SMALL = ("--page-size=8", "--chunk-size=64", "--dtype=float32")
ONE_WORKER = ("--prefill=0", "--local-prefill-tokens=256")  # which starts in half the time
TRANSOM = (sys.executable, "-m", "transom_cli")
_STRICT_GRAPHS = (Path(__file__).with_name("strict_graphs"), ROOT)
# Making a client takes 25 ms, and tests poll. No connection is kept, since services come and go.
_SCRAPER = httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


class Server(Stack):
    def __init__(self, model, *flags, **variables):
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TRANSOM_", "TRITON_INTERPRET"))
        }
        defaults = {
            "TRANSOM_LOCAL_PREFILL_TOKENS": "0",
            "TRANSOM_INTERNAL_SECRET": "test",
            "TRANSOM_STORE": "none",
            "TRANSOM_EMBEDDING_CACHE_SIZE": "0",
            "TRANSOM_THREADS": "1",
        }
        if "--graphs=on" in flags:
            path = [*_STRICT_GRAPHS, *filter(None, [inherited.get("PYTHONPATH")])]
            defaults["PYTHONPATH"] = os.pathsep.join(map(str, path))
        self.variables = inherited | defaults | variables
        super().__init__(model, *flags, env=self.variables)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=90)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=90)

    def complete(self, prompt, max_tokens=64, extra=None, **options):
        extra_body = {"return_token_ids": True, "ignore_eos": True} | (extra or {})
        options = {"temperature": 0, "max_tokens": max_tokens, "extra_body": extra_body} | options
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def chat(self, content, max_tokens=8, extra=None, **options):
        return self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": content}],
            extra_body={"return_token_ids": True, "ignore_eos": True} | (extra or {}),
            **{"temperature": 0, "max_tokens": max_tokens} | options,
        )

    def complete_all(self, prompts, **options):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda prompt: self.complete(prompt, **options), prompts))

    @contextmanager
    def service(self, role, *flags, port=None):
        """One more process beside the stack. Yields it and a client for it, at once."""
        port = port or free_port()
        process = subprocess.Popen([*TRANSOM, role, self.model, f"--port={port}", *flags], env=self.variables)
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http:
                yield process, http
        finally:
            process.terminate()
            process.wait(60)

    def metrics_text(self, url=None):
        return _SCRAPER.get(f"{url or self.url}/metrics").text

    def metric(self, name, url=None, **labels):
        text = self.metrics_text(url)
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        [value] = [
            s.value for s in samples if s.name == f"transom_{name}" and labels.items() <= s.labels.items()
        ]
        return value

    def wait_until_idle(self):
        """Every worker is ready, and no page is pinned, in quarantine or on its way to the store."""

        def idle(worker):
            held = sum(use["pinned"] + use["quarantined"] for use in uses_of(worker, "", "host_"))
            held += (worker.get("store") or {}).get("unwritten_pages", 0)
            return worker["ready"] and not (worker["running"] or worker["waiting"] or held)

        wait_for(lambda: all(map(idle, self.workers())))


def run(*arguments):
    return subprocess.run([*TRANSOM, *map(str, arguments)], capture_output=True, text=True, timeout=240)


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/ready").is_success
    return False


def uses_of(worker, *prefixes):
    """Its status's counts of frames and of each kind's pages: "" for the device's, and "host_"."""
    prefixes = () if worker["role"] == "encoder" else prefixes
    return [use for at in prefixes for use in (worker[f"{at}frames"], *worker[f"{at}pools"].values())]


def engine_of(worker):
    [engine] = ranks_of(worker)
    return engine


def ranks_of(worker):
    return sorted(psutil.Process(worker["pid"]).children(), key=lambda rank: (rank.create_time(), rank.pid))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@contextmanager
def frozen(process):
    process.suspend()
    try:
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        if process.is_running():
            process.resume()


def ids(response):
    return response.choices[0].token_ids


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens

"""Runs every check and prints what it finds."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rich.console import Console
from rich.text import Text

from transom.checkpoint.spec import ModelSpec, read_json
from transom.errors import SetupError
from transom.families import check_supported, parse_spec
from transom.hub import fetch_config
from transom.settings.engine import EngineConfig
from transom.wire.status import NixlBackend
from transom.worker.shared_memory import free_shared_memory
from transom_cli.doctor import host, rdma
from transom_cli.doctor.finding import Finding
from transom_cli.doctor.fit import Memory, check_fit
from transom_cli.doctor.gpus import check_gpus, survey_gpus
from transom_cli.doctor.kernels import check_back_end
from transom_cli.doctor.transfer import check_transfer

Check = Callable[[], Finding]

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}
_STATUS_WIDTH, _NAME_WIDTH, _MOST_DETAIL = 9, 16, 500


def run_doctor(model: str | None, engine: EngineConfig, backend: NixlBackend, revision: str | None) -> int:
    return report(_list_checks(model, engine, Path("/"), backend, revision))


def report(checks: Mapping[str, Check]) -> int:
    """Print each finding as it comes, and return the exit status."""
    console = Console(soft_wrap=True)
    failed = False
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:
            finding = Finding("failed", f"the check crashed: {error!r}", "Report this output as a bug.")
        status = (finding.status.ljust(_STATUS_WIDTH), _STYLES[finding.status])
        detail = " ".join(finding.detail.split())[:_MOST_DETAIL]
        console.print(Text.assemble(status, name.ljust(_NAME_WIDTH), detail))
        if finding.remedy:
            console.print(Text(" " * (_STATUS_WIDTH + _NAME_WIDTH) + finding.remedy))
        failed |= finding.status == "failed"
    return int(failed)


def _list_checks(
    model: str | None,
    engine: EngineConfig,
    root: Path,
    backend: NixlBackend = "UCX",
    revision: str | None = None,
) -> dict[str, Check]:
    spec, about_model = _read_model(model, revision)
    fp8 = bool(spec and "fp8" in spec.codings)
    survey = survey_gpus(root)
    serving = survey.serving(engine)
    on_gpu, spans_machines = bool(serving), engine.nodes > 1

    def fit() -> Finding:
        if spec is None:
            return Finding("skipped", "there is no model to size", "Name one that can be read.")
        if on_gpu:
            return check_fit(spec, engine, Memory(min(gpu.memory for gpu in serving), len(survey.gpus)))
        return check_fit(spec, engine, Memory(host.host_memory(root), gpus=0))

    checks: dict[str, Check] = {
        "Model": lambda: about_model,
        "GPUs": lambda: check_gpus(survey, engine, root, fp8_weights=fp8),
        "RDMA": lambda: rdma.check_rdma(
            root, spans_machines=spans_machines, has_library=rdma.has_verbs_library()
        ),
        "Locked memory": lambda: rdma.check_memlock(root, spans_machines=spans_machines),
        "GPUDirect": lambda: rdma.check_gpu_direct(root, on_gpu=on_gpu),
        "Shared memory": lambda: host.check_shared_memory(
            free_shared_memory(root), uses_nccl=on_gpu and engine.ranks > 1
        ),
        "NUMA balancing": lambda: host.check_numa_balancing(root),
        "Fit": fit,
        "NIXL": lambda: check_transfer(engine.device if on_gpu else "cpu", backend),
        "Kernels": lambda: check_back_end(spec, engine, on_gpu=on_gpu),
    }
    if engine.device.startswith("cuda") and not on_gpu:
        no_device = Finding("skipped", f"--device {engine.device} is not usable", "See the GPUs line.")
        checks |= dict.fromkeys(["Fit", "Kernels"], lambda: no_device)
    return checks


def _read_model(model: str | None, revision: str | None) -> tuple[ModelSpec | None, Finding]:
    if model is None:
        return None, Finding(
            "skipped", "none was named", "Run 'transom doctor MODEL' with its serving flags."
        )
    try:
        check_supported(config := read_json(fetch_config(model, revision)))
        spec = parse_spec(config)
    except Exception as error:  # a config can be malformed in ways that nothing expects
        detail = str(error) if isinstance(error, SetupError) else f"cannot read its config: {error!r}"
        return None, Finding("failed", detail, "Name a supported model, its folder or its config.json.")
    kinds = spec.windowed_layers
    return spec, Finding(
        "ok", f"{spec.family}, {kinds.count(False)} full and {kinds.count(True)} window layers"
    )

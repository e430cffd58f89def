"""Compares the back end that would serve with the reference."""

from functools import partial

import torch

from transom.checkpoint.spec import ModelSpec
from transom.engine.readiness import check_kernels
from transom.families import parse_spec
from transom.kernels.cpu.check import check_int8
from transom.kernels.device import choose_device, choose_dtype, dtype_name, use_in_this_thread
from transom.kernels.reference import Kernels
from transom.kernels.select import select_kernels
from transom.settings.engine import EngineConfig
from transom_cli.doctor.finding import Finding
from transom_cli.doctor.isolation import ProbeError, run_isolated

_SECONDS = 600  # everything is compiled afresh
_WITHOUT_A_MODEL = parse_spec(
    {"vocab_size": 1, "max_position_embeddings": 2048, "hidden_size": 512, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "num_hidden_layers": 2, "sliding_window_pattern": 2, "sliding_window": 128}
    | {"num_experts": 2, "num_experts_per_tok": 1}
)


def check_back_end(spec: ModelSpec | None, engine: EngineConfig, *, on_gpu: bool) -> Finding:
    try:
        name, setting = run_isolated(partial(_compare, spec or _WITHOUT_A_MODEL, engine), _SECONDS)
    except ProbeError as error:
        remedy = "Check that Triton matches PyTorch and has a C compiler." if on_gpu else "Try another $CC."
        return Finding("failed", str(error), f"{remedy} If results are wrong, report this output as a bug.")
    if name == Kernels.name:
        remedy = "Install gcc, or run 'pip install ziglang'."
        return Finding("warning", "no C compiler, so the slow reference kernels would serve", remedy)
    return Finding("ok", f"the {name} kernels match the reference in {setting}")


def _compare(spec: ModelSpec, engine: EngineConfig) -> tuple[str, str]:
    device = choose_device(engine.device)
    dtype = choose_dtype(engine.dtype, device)
    use_in_this_thread(device)
    threads = engine.threads or torch.get_num_threads()
    select = partial(select_kernels, engine.kernels, device, dtype, threads)
    kernels, setting = select(), f"{dtype_name(dtype)} on {device}"
    if engine.weight_dtype == "int8":
        check_int8(select(engine.weight_dtype), dtype)
        setting += ", with int8 weights"
    check_kernels(kernels, spec, engine, dtype, device)
    return kernels.name, setting

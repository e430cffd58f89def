"""Whether PyTorch can use this machine's GPUs, and whether they suit the settings."""

from dataclasses import dataclass
from pathlib import Path

import torch

from transom.settings.engine import EngineConfig
from transom_cli.doctor.finding import Finding, Status, format_size
from transom_cli.doctor.isolation import ProbeError, run_isolated

DRIVER_VERSION = "proc/driver/nvidia/version"
_DEVICE_NODES = ("dev/nvidiactl", "dev/dxg")  # the second is WSL's
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_SURVEY_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    capability: int  # 90 for sm_90
    memory: int


@dataclass(frozen=True, slots=True)
class GpuSurvey:
    gpus: tuple[Gpu, ...] = ()
    torch_cuda: str | None = None  # the version that PyTorch was built for
    error: str = ""

    def serving(self, engine: EngineConfig) -> tuple[Gpu, ...]:
        """The GPUs that a worker's ranks would take on this machine."""
        first = _first_index(engine)
        return () if engine.device == "cpu" else self.gpus[first : first + engine.local_ranks]


def survey_gpus(root: Path) -> GpuSurvey:
    if torch.version.cuda is None or not _has_device_node(root):
        return GpuSurvey(torch_cuda=torch.version.cuda)
    try:
        return GpuSurvey(run_isolated(_list_gpus, _SURVEY_SECONDS), torch.version.cuda)
    except ProbeError as error:
        return GpuSurvey(torch_cuda=torch.version.cuda, error=str(error))


def check_gpus(survey: GpuSurvey, engine: EngineConfig, root: Path, *, fp8_weights: bool) -> Finding:
    if engine.device == "cpu":
        return Finding("skipped", "--device cpu uses none", "Drop --device cpu to check the GPUs.")
    if not survey.gpus:
        return _explain_absence(survey, engine, root)
    if (needed := _first_index(engine) + engine.local_ranks) > len(survey.gpus):
        return Finding(
            "failed",
            f"the settings need {needed} GPUs on this machine, and PyTorch sees {len(survey.gpus)}",
            "Lower --tp or --dp, spread the ranks with --nodes, or check --device and CUDA_VISIBLE_DEVICES.",
        )
    oldest = min(survey.serving(engine), key=lambda gpu: gpu.capability)
    card = f"{oldest.name} is sm_{oldest.capability}"
    if oldest.capability < 80:
        remedy = "Use an A100, an RTX 30 or newer, or --device cpu."
        return Finding("failed", f"{card}, and the kernels need sm_80", remedy)
    if engine.weight_dtype == "int8":
        return Finding(
            "failed", "int8 weights are only for a CPU", "Drop --weight-dtype, or add --device cpu."
        )
    if oldest.capability < 90 and fp8_weights:
        remedy = "Use an H100 or newer, or an unquantised checkpoint."
        return Finding("failed", f"{card}, and FP8 weights need sm_90", remedy)
    if oldest.capability < 90 and engine.kv_dtype == "fp8":
        return Finding("failed", f"{card}, and FP8 KV needs sm_90", "Drop --kv-dtype fp8.")
    kinds = [
        f"{survey.gpus.count(gpu)} x {gpu.name} (sm_{gpu.capability}, {format_size(gpu.memory)})"
        for gpu in dict.fromkeys(survey.gpus)
    ]
    return Finding("ok", f"{', '.join(kinds)}; PyTorch for CUDA {survey.torch_cuda}")


def _explain_absence(survey: GpuSurvey, engine: EngineConfig, root: Path) -> Finding:
    # With --device auto the server still starts, on the CPU.
    status: Status = "warning" if engine.device == "auto" else "failed"
    has_driver = (root / DRIVER_VERSION).exists()
    if not _has_device_node(root):
        if has_driver:
            return Finding(
                status,
                "the NVIDIA driver is loaded, but /dev has no GPU",
                "Start the container with --gpus all, or request nvidia.com/gpu. On a host, run nvidia-smi.",
            )
        if _has_card(root):
            remedy = "Install NVIDIA's driver and reboot, until nvidia-smi lists the card."
            return Finding(status, "there is an NVIDIA card, but no driver is loaded", remedy)
        if engine.device == "auto":
            return Finding("skipped", "none, so models run on the CPU", "Large models need NVIDIA GPUs.")
        return Finding("failed", f"--device {engine.device}, but there is no GPU", "Use --device cpu.")
    if survey.torch_cuda is None:
        return Finding(
            status,
            "there is a GPU, but this PyTorch is built for CPUs only",
            "Run 'pip uninstall torch', then install a CUDA build as pytorch.org/get-started shows.",
        )
    return Finding(
        status,
        f"PyTorch cannot use the GPUs: {survey.error or 'it sees none'}",
        f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {survey.torch_cuda} or later; "
        "if it does not, update the driver.",
    )


def _first_index(engine: EngineConfig) -> int:
    return int(engine.device.partition(":")[2] or 0)


def _has_device_node(root: Path) -> bool:
    return any((root / node).exists() for node in _DEVICE_NODES)


def _has_card(root: Path) -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def _list_gpus() -> tuple[Gpu, ...]:
    torch.cuda.init()  # unlike is_available, it raises with the reason
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return tuple(Gpu(card.name, 10 * card.major + card.minor, card.total_memory) for card in cards)

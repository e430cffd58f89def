"""The towers on the fake `cuda:1`: where their tensors lie, what would compile, and their bytes."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.engine.fake_gpu.fake_cuda import CONTEXT_BYTES, GIB, GPU, FakeCuda, WrongDevice
from tests.models.towers import small_towers
from tests.models.towers.seeded import Sound, Video
from tests.seeded import seeing_gemma
from transom.errors import MediaError, SetupError
from transom.families import read_spec
from transom.hub import fetch_model
from transom.models.checkpoint import Checkpoint
from transom.models.towers import attention
from transom.models.towers.load import load_towers
from transom.models.towers.mel import Mel
from transom.models.towers.memory import reserve_peak
from transom.models.towers.reader import Loader, Reader
from transom.models.towers.settings import TowerSettings
from transom.settings.engine import DeviceConfig
from transom.settings.service import ServiceSettings
from transom.wire.media import MediaOptions
from transom_encoder import service
from transom_encoder.files.limits import FileLimits
from transom_encoder.files.sound import MOST_RATE
from transom_encoder.settings import MediaSettings

LIMITS = FileLimits().max_pixels, MOST_RATE
REAL_TOKENIZER = small_towers.TOKENIZER | {
    "d_model": 1024,
    "encoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
    "encoder_layers": 24,
    "codebook_size": [1024, 1024, 256, *[128] * 17],
}
_GEMMA_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}
# The vision config and the hidden size of Gemma 3's 27B, and of Gemma 4's 31B, E4B and 12B.
REAL_GEMMAS = {
    "gemma3": (_GEMMA_TOWER | {"image_size": 896, "patch_size": 14}, 5376),
    "gemma4": (_GEMMA_TOWER | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True}, 5376),
    "gemma4-e": ({"use_clipped_linears": True}, 2560),
    "gemma4-unified": ({"patch_size": 16}, 3840),
}


class Libraries(TorchFunctionMode):
    """Attention goes where PyTorch would send it on an H100. `builds` has what is built for each shape."""

    def __init__(self):
        super().__init__()
        self.builds = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if function is F.scaled_dot_product_attention:
            return self._attend(*args)
        if name.startswith(("conv", "fft_", "stft")) or (name == "abs" and args[0].is_complex()):
            self.builds.add((name, *args[0].shape))
        return function(*args, **kwargs)

    def _attend(self, q, k, v, mask=None):
        flags, given = torch.backends.cuda, [x for x in (q, k, v, mask) if x is not None]
        if flags.cudnn_sdp_enabled():
            self.builds.add(("cuDNN's attention", *q.shape))
        if not all(x.is_cuda for x in given):
            raise WrongDevice("attention was given a tensor on the CPU")
        assert flags.mem_efficient_sdp_enabled() and q.shape[1] == k.shape[1] and not q.shape[3] % 8
        assert all(x.ndim == 4 and x.stride(3) == 1 for x in given), "no fused kernel takes these"
        # The kernel takes the mask as numbers, and copies it again to align its lines.
        biases = [mask.to(q.dtype) for _ in range(2) if mask is not None]
        output = torch.empty_like(q.transpose(1, 2), memory_format=torch.contiguous_format)
        del biases
        return output.transpose(1, 2)


class Unread(Reader):
    def tensor(self, name, *shape):
        return torch.empty(shape, dtype=self.dtype, device=self.device)


@pytest.fixture
def libraries(cuda):
    with Libraries() as libraries:
        yield libraries


@pytest.fixture
def cuda():
    with FakeCuda() as cuda:

        def reset_peak(device):
            cuda.require(device)
            cuda.peak_live = cuda.live

        stubs = {"memory_allocated": lambda _: cuda.live, "max_memory_allocated": lambda _: cuda.peak_live}
        with patch.multiple(torch.cuda, reset_peak_memory_stats=reset_peak, **stubs):
            yield cuda


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Those of the real sizes are good only for their configs."""
    small, real = (small_towers.write(tmp_path_factory.mktemp("towers")) for _ in range(2))
    config = json.loads((real / "config.json").read_text()) | small_towers.REAL | {"hidden_size": 4096}
    (real / "config.json").write_text(json.dumps(config))
    (real / "audio_tokenizer/config.json").write_text(json.dumps(REAL_TOKENIZER))
    smolvlm = fetch_model("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", weights=True)
    return {"small": small, "v2.5": real, "smolvlm": smolvlm}


def unread():
    return patch.object(
        Loader, "load", lambda it, _, build, ignore: build(Unread(Checkpoint(None), it.dtype, it.device))
    )


def load_shapes(folder):
    with unread():
        return load_towers(folder, read_spec(folder), TowerSettings(), torch.bfloat16, GPU)


def picture(towers, height, width):
    [unit] = towers.plan_image(height, width, MediaOptions()).units
    return [(unit, np.zeros((1, height, width, 3), np.uint8))]


def video(towers, height, width):
    unit = towers.plan_video(Video.steady(64, 1, height, width), None, MediaOptions()).units[0]
    return [(unit, np.zeros((len(unit.frames), height, width, 3), np.uint8))]


def sound(towers, rate, seconds):
    if "audio" not in towers.kinds:
        return []
    unit = towers.plan_audio(Sound(rate, int(rate * seconds))).units[0]
    return [(unit, np.zeros(len(unit.samples), np.float32))]


def mixed(towers, size=1):
    return picture(towers, 150, 210 * size) + video(towers, 64 * size, 96) + sound(towers, 44_100, size)


@pytest.mark.parametrize(
    ("model", "dtype", "settings"),
    [
        ("small", torch.bfloat16, {}),
        ("small", torch.float32, {"vision_sinks": "softmax", "audio_mask": "none"}),
        ("smolvlm", torch.bfloat16, {}),
    ],
)
def test_all_work_is_on_the_gpu_and_a_new_shape_builds_nothing(
    folders, cuda, libraries, model, dtype, settings
):
    folder = folders[model]
    towers = small_towers.load(folder, dtype, GPU, **settings) if model == "small" else load_shapes(folder)
    weights = cuda.live
    for size in (1, 3):
        batch = mixed(towers, size)
        assert [(len(rows), rows.device) for rows in towers.embed(batch)] == [(u.rows, GPU) for u, _ in batch]
    assert libraries.builds <= {("fft_rfft", 256, 960)}
    assert cuda.live == weights > 0


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda"])  # this thread's own is 0
def test_a_tensor_on_another_device_is_caught(folders, libraries, monkeypatch, device):
    towers, filters = load_shapes(folders["small"]), Mel._filters
    monkeypatch.setattr(Mel, "_filters", lambda mel, _: filters(mel, torch.device(device)))
    with pytest.raises(WrongDevice):
        towers.embed(mixed(towers))


def test_the_default_attention_is_caught(folders, libraries, monkeypatch):
    monkeypatch.setattr(attention, "_BACKENDS", [*attention._BACKENDS, attention.SDPBackend.CUDNN_ATTENTION])
    towers = load_shapes(folders["small"])
    towers.embed(picture(towers, 64, 64))
    assert {name for name, *_ in libraries.builds} == {"cuDNN's attention"}


def filled(towers, first, last=()):
    """As many of `first` as the batcher would put before `last`."""
    room = towers.batch_rows - sum(unit.rows for unit, _ in last)
    return [*first * (room // first[0][0].rows), *last] if first else last


@pytest.mark.parametrize(
    ("model", "weights", "peak", "held"), [("v2.5", 2.4, 1.6, 4.8), ("smolvlm", 0.2, 1.5, 2.4)]
)
def test_no_admitted_batch_needs_more_than_the_worst(folders, cuda, libraries, model, weights, peak, held):
    """The figures are those of docs/performance.md, in GiB."""
    towers = load_shapes(folders[model])
    reserve_peak(towers, GPU, *LIMITS)
    with cuda.counting() as worst:
        towers.embed(towers.worst_batch(*LIMITS))
    for batch in [
        picture(towers, 8000, 16_000),
        picture(towers, 65_535, 1953),
        picture(towers, 2048, 4096),
        video(towers, 16_000, 8000),
        video(towers, 1, 65_535),
        video(towers, 2300, 2300),
        filled(towers, picture(towers, 1024, 1024)),
        filled(towers, video(towers, 1080, 1920), sound(towers, MOST_RATE, 61)),
        filled(towers, sound(towers, 24_000, 20.4), picture(towers, 1, 1)),
    ]:
        with cuda.counting() as counts:
            towers.embed(batch)
        assert 0 < counts["bytes"] <= worst["bytes"]
    counted = [size / GIB for size in (cuda.live, worst["bytes"], cuda.reserved)]
    assert counted == pytest.approx([weights, peak, held], abs=0.05)


@pytest.mark.parametrize(
    ("kind", "budget", "weights", "peak", "held"),
    [
        ("gemma3", 256, 0.8, 1.1, 2.4),
        ("gemma4", 280, 1.1, 0.7, 2.1),
        ("gemma4-e", 1120, 0.3, 0.6, 1.3),
        ("gemma4-unified", 280, 0.1, 0.2, 0.4),
    ],
)
def test_no_batch_of_gemmas_needs_more_than_the_worst(
    tmp_path, cuda, libraries, kind, budget, weights, peak, held
):
    """The figures are those of docs/reference/media.md, in GiB."""
    config = seeing_gemma.config(kind).to_dict() | {"mm_tokens_per_image": budget}
    config["vision_config"], config["text_config"]["hidden_size"] = REAL_GEMMAS[kind]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"max_soft_tokens": budget}))
    towers = load_shapes(tmp_path)
    reserve_peak(towers, GPU, *LIMITS)
    with cuda.counting() as worst:
        towers.embed(towers.worst_batch(*LIMITS))
    for size in [(16_000, 8000), (65_535, 1953), (1953, 65_535)]:
        batch = filled(towers, picture(towers, 480, 640), picture(towers, *size))
        with cuda.counting() as counts:
            assert [(len(rows), rows.device) for rows in towers.embed(batch)] == [
                (u.rows, GPU) for u, _ in batch
            ]
        assert 0 < counts["bytes"] <= worst["bytes"]
    assert not libraries.builds
    counted = [size / GIB for size in (cuda.live, worst["bytes"], cuda.reserved)]
    assert counted == pytest.approx([weights, peak, held], abs=0.05)


@pytest.mark.parametrize(
    ("room", "subject"), [(1, "the towers' weights"), (3, "the encoder's largest batch")]
)
def test_too_little_memory_stops_the_encoder(folders, cuda, libraries, monkeypatch, room, subject):
    cuda.neighbours = cuda.total - CONTEXT_BYTES - room * GIB
    monkeypatch.setattr(service, "bind_to_gpu", lambda _: None)
    encoder = service.Encoder(ServiceSettings(), MediaSettings())
    with unread(), pytest.raises(SetupError, match=f"cuda:1 has too little free memory for {subject}"):
        encoder._load(str(folders["v2.5"]), DeviceConfig(device="cuda:1", threads=torch.get_num_threads()))


def test_smolvlm_refuses_a_side_whose_weights_would_not_fit(folders, cuda):
    towers = load_shapes(folders["smolvlm"])
    for make in (picture, video):
        with pytest.raises(MediaError, match="a side is over the limit of 65,535"):
            make(towers, 1, 65_536)


def test_a_cpu_runs_no_batch_at_start_up(folders):
    towers = small_towers.load(folders["small"])
    with patch.object(towers, "embed") as embed:
        reserve_peak(towers, torch.device("cpu"), *LIMITS)
    embed.assert_not_called()

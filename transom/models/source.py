"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import importlib.util
import pkgutil
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from transom.errors import SetupError
from transom.paths import cache_folder
from transom.spec import ModelSpec, read_json, read_spec

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
BPE_FILES = ("vocab.json", "merges.txt")  # what older models have in place of tokenizer.json
_WEIGHT_INDEX, _SINGLE_WEIGHT_FILE = "model.safetensors.index.json", "model.safetensors"
_MTP_FILE = "model_mtp.safetensors"  # an index need not list it
AUDIO_TOKENIZER_FILES = ("audio_tokenizer/config.json", "audio_tokenizer/model.safetensors")
_TOWER_FILES = ("preprocessor_config.json", "processor_config.json", *AUDIO_TOKENIZER_FILES)
_TOWER_TENSORS = {
    "mimo_v2": r"(visual|audio_encoder|speech_embeddings)\..*",
    "smolvlm": r"model\.(vision_model|connector)\..*",
}
_FP8_SETTINGS = {
    "quant_method": "fp8",
    "store_dtype": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def fetch_model(model: str, *, weights: bool) -> Path:
    """Return a folder with the model's files, downloading any that are missing."""
    if (folder := Path(model).expanduser()).is_dir():
        check_supported(read_spec(folder))
        if weights:
            _refuse_pickle(model, {path.name for path in folder.iterdir()})
        return folder
    folder = _download_config(model).parent
    check_supported(spec := read_spec(folder))  # before fetching gigabytes
    listed = _list_files(model, ("tokenizer.json", *BPE_FILES))
    if weights:
        _refuse_pickle(model, listed)
    names = [*_TEXT_FILES, *([] if "tokenizer.json" in listed else BPE_FILES)]
    if weights:
        names += [_WEIGHT_INDEX, _MTP_FILE, *(_TOWER_FILES if spec.media_kinds else ())]
    for name in names:
        if name in listed:
            _download(model, name)
    if weights:
        for path in weight_files(folder):
            _download(model, str(path.relative_to(folder)))
    return folder


def fetch_towers(model: str) -> Path:
    """As `fetch_model`, but of the weights only the files that hold the towers, and no tokenizer."""
    if Path(model).expanduser().is_dir():
        return fetch_model(model, weights=True)
    folder = _download_config(model).parent
    check_supported(spec := read_spec(folder))
    if not spec.media_kinds:
        return folder
    listed = _list_files(model, _TOWER_FILES)
    _refuse_pickle(model, listed)
    for name in (_WEIGHT_INDEX, *_TOWER_FILES):
        if name in listed:
            _download(model, name)
    for path in tower_files(folder, spec):
        _download(model, str(path.relative_to(folder)))
    return folder


def fetch_config(model: str) -> Path:
    """The config alone, which may also be given as a file. The model need not be one that can be served."""
    if (path := Path(model).expanduser()).exists():
        return path / "config.json" if path.is_dir() else path
    return _download_config(model)


def _download_config(model: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise SetupError(f"the model {model!r} is neither a folder nor a Hugging Face name")
    return _download(model, "config.json")


def _download(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise SetupError(
            f"{model!r} is not a folder, and fetching its {name} from the Hugging Face hub failed "
            f"(check the name and the network, and set HF_TOKEN for a gated model): {error}"
        ) from error


def _list_files(model: str, one_of: tuple[str, ...]) -> set[str]:
    """Without the hub, the cache must hold `one_of` those files."""
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        return {file.rfilename for file in model_info(model, timeout=30).siblings or []}
    except Exception as error:  # perhaps offline, so what is cached must do
        names = (*_TEXT_FILES, *BPE_FILES, *_TOWER_FILES, _WEIGHT_INDEX)
        cached = {name for name in names if isinstance(try_to_load_from_cache(model, name), str)}
        if cached.isdisjoint(one_of):
            raise SetupError(
                f"cannot list the files of {model!r} on the Hugging Face hub: {error}"
            ) from error
        return cached


def _refuse_pickle(model: str, names: set[str]) -> None:
    pickled = any(name.startswith("pytorch_model") for name in names)
    if pickled and names.isdisjoint((_WEIGHT_INDEX, _SINGLE_WEIGHT_FILE)):
        raise SetupError(
            f"{model!r} has only pickled weights, which can run code and are never read; "
            "load it with transformers and call save_pretrained to get safetensors"
        )


def check_supported(spec: ModelSpec) -> None:
    package = importlib.util.find_spec("transom.models.families")
    assert package is not None
    families = [module.name for module in pkgutil.iter_modules(package.submodule_search_locations)]
    if spec.family not in families:
        raise SetupError(f"model_type {spec.family!r} is not supported; these are: {', '.join(families)}")
    spec.require("store_dtype", "fp8")
    if settings := spec.config.get("quantization_config"):
        if not isinstance(settings, dict):
            raise SetupError("config.json: quantization_config must be an object")
        for key, supported in _FP8_SETTINGS.items():
            required = key in ("quant_method", "weight_block_size")
            if (value := settings.get(key)) != supported and (required or value is not None):
                raise SetupError(
                    f"the checkpoint is quantised with {key} = {value!r}, which is not supported; "
                    "weights must be unquantised, or FP8 (e4m3) in blocks of 128 x 128"
                )


def weight_files(folder: Path) -> list[Path]:
    paths = set(_files_holding(folder, ".*"))
    return sorted(paths | {folder / _MTP_FILE} if (folder / _MTP_FILE).exists() else paths)


def tower_pattern(spec: ModelSpec) -> str:
    """Matches the names of the towers' tensors."""
    return _TOWER_TENSORS[spec.family]


def tower_files(folder: Path, spec: ModelSpec) -> list[Path]:
    return _files_holding(folder, tower_pattern(spec))


def _files_holding(folder: Path, pattern: str) -> list[Path]:
    names = [_SINGLE_WEIGHT_FILE]
    if (folder / _WEIGHT_INDEX).exists() and not (folder / _SINGLE_WEIGHT_FILE).exists():
        places, wanted = read_json(folder / _WEIGHT_INDEX).get("weight_map", {}), re.compile(pattern)
        names = sorted({file for tensor, file in places.items() if wanted.fullmatch(tensor)})
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise SetupError(f"{_WEIGHT_INDEX} names {outside[0]!r}, which is outside the model's folder")
    return [folder / name for name in names]


def weights_digest(folder: Path) -> str:
    """Names the weights by their whole content, so that KV never passes between two fine-tunes."""
    with ThreadPoolExecutor(8) as threads:
        return hashlib.sha256("".join(threads.map(_file_digest, weight_files(folder))).encode()).hexdigest()[
            :32
        ]


def _file_digest(path: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name):
        return path.name  # the hub's cache names a file by its SHA-256
    stat = path.stat()
    version = repr((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = cache_folder("digests") / hashlib.sha256(version.encode()).hexdigest()
    if note.exists() and len(digest := note.read_text()) == 64:
        return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        note.write_text(digest)
    return digest

"""Finds a model's files, in a folder or on the Hugging Face hub."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from transom.checkpoint.files import (
    BPE_FILES,
    MTP_FILE,
    SINGLE_WEIGHT_FILE,
    WEIGHT_INDEX,
    tower_files,
    weight_files,
)
from transom.checkpoint.origin import Origin
from transom.errors import SetupError
from transom.families import read_spec

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
AUDIO_TOKENIZER_FILES = ("audio_tokenizer/config.json", "audio_tokenizer/model.safetensors")
_TOWER_FILES = ("preprocessor_config.json", "processor_config.json", *AUDIO_TOKENIZER_FILES)


def fetch_model(model: str, revision: str | None = None, *, weights: bool) -> Path:
    """Return a folder with the model's files, all of one commit, downloading any that are missing."""
    if (folder := Path(model).expanduser()).is_dir():
        _check_folder_revision(folder, revision)
        read_spec(folder)
        if weights:
            _refuse_pickle(model, {path.name for path in folder.iterdir()})
        return folder
    folder = _download_config(model, revision).parent
    spec = read_spec(folder)  # before fetching gigabytes
    listed = _list_files(model, folder, ("tokenizer.json", *BPE_FILES))
    extras = [WEIGHT_INDEX, MTP_FILE, *(_TOWER_FILES if spec.media_kinds else ())] if weights else []
    if weights:
        _refuse_pickle(model, listed)
    # The tokenizer comes later, so that a cache which has it has no template missing.
    _download(model, folder, _matching(folder, listed, [*_TEXT_FILES, *extras]))
    tokenizer = _matching(folder, listed, _tokenizer_files(listed))
    _download(model, folder, tokenizer + (weight_files(folder) if weights else []))
    return folder


def fetch_towers(model: str, revision: str | None = None) -> Path:
    """As `fetch_model`, but of the weights only the files that hold the towers, and no tokenizer."""
    if Path(model).expanduser().is_dir():
        return fetch_model(model, revision, weights=True)
    folder = _download_config(model, revision).parent
    spec = read_spec(folder)
    if spec.media_kinds:
        _refuse_pickle(model, listed := _list_files(model, folder, (WEIGHT_INDEX, SINGLE_WEIGHT_FILE)))
        _download(model, folder, _matching(folder, listed, [WEIGHT_INDEX, *_TOWER_FILES]))
        _download(model, folder, tower_files(folder, spec))
    return folder


def fetch_config(model: str, revision: str | None = None) -> Path:
    """The config alone, which may also be given as a file. The model need not be one that can be served."""
    if (path := Path(model).expanduser()).exists():
        config = path / "config.json" if path.is_dir() else path
        _check_folder_revision(config.parent, revision)
        return config
    return _download_config(model, revision)


def commit_of(folder: Path) -> str | None:
    """The hub's cache names a folder after its commit. Other folders have none."""
    for path in (folder.absolute(), folder.resolve()):  # either may be a link
        if path.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.name):
            return path.name
    return None


def origin_of(folder: Path, *, text: bool = True) -> Origin:
    """`text` is false for a service that does not fetch the tokenizer and the template."""
    if not text:
        return Origin(commit_of(folder))
    names = _files_in(folder)
    digests = {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()[:32]
        for path in _matching(folder, names, [*_TEXT_FILES, *_tokenizer_files(names)])
    }
    return Origin(commit_of(folder), digests)


def _tokenizer_files(names: set[str]) -> Sequence[str]:
    return ["tokenizer.json"] if "tokenizer.json" in names else BPE_FILES


def _matching(folder: Path, names: set[str], patterns: Sequence[str]) -> list[Path]:
    return [folder / name for pattern in patterns for name in fnmatch.filter(sorted(names), pattern)]


def _files_in(folder: Path) -> set[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return {str(path.relative_to(folder)) for path in paths if os.path.isfile(path)}


def _check_folder_revision(folder: Path, revision: str | None) -> None:
    if revision and revision != commit_of(folder):
        raise SetupError(f"--revision {revision} needs a Hugging Face name, and {folder} is a folder")


def _download_config(model: str, revision: str | None) -> Path:
    """The one request that names a branch or a tag. The rest name the commit that it led to."""
    from huggingface_hub import hf_hub_download

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise SetupError(f"the model {model!r} is neither a folder nor a Hugging Face name")
    with _fetching(model, "config.json", revision):
        return Path(hf_hub_download(model, "config.json", revision=revision or None))


def _download(model: str, folder: Path, paths: list[Path]) -> None:
    """`snapshot_download` would list the files again, with no timeout, and hide why that failed."""
    from huggingface_hub import hf_hub_download

    for name in [str(path.relative_to(folder)) for path in paths if not path.exists()]:
        with _fetching(model, name, commit := commit_of(folder)):
            hf_hub_download(model, name, revision=commit)


@contextmanager
def _fetching(model: str, what: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        what = f"{what} at revision {revision}" if revision else what
        raise SetupError(
            f"{model!r} is not a folder, and fetching its {what} from the Hugging Face hub failed "
            f"(check the name and the network, and set HF_TOKEN for a gated model): {error}"
        ) from error


def _list_files(model: str, folder: Path, one_of: tuple[str, ...]) -> set[str]:
    """Without the hub, the cache must hold `one_of` those files."""
    from huggingface_hub import model_info

    try:
        info = model_info(model, revision=commit_of(folder), timeout=30)
        return {file.rfilename for file in info.siblings or []}
    except Exception as error:  # perhaps offline, so what is cached must do
        if (cached := _files_in(folder)).isdisjoint(one_of):
            raise SetupError(
                f"cannot list the files of {model!r} on the Hugging Face hub: {error}"
            ) from error
        return cached


def _refuse_pickle(model: str, names: set[str]) -> None:
    pickled = any(name.startswith("pytorch_model") for name in names)
    if pickled and names.isdisjoint((WEIGHT_INDEX, SINGLE_WEIGHT_FILE)):
        raise SetupError(
            f"{model!r} has only pickled weights, which can run code and are never read; "
            "load it with transformers and call save_pretrained to get safetensors"
        )

"""Finds the GGUF file for a model's name, and downloads it the first time.

A model is built in a scratch folder, under a lock, and moved into place in one step. So what is in place
is complete, and using it needs no network.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

from turnbuckle._cache import cache_dir
from turnbuckle.exceptions import UserError

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DEFAULT_REVISION = "31b70e2e869a7173562077fd711b654946d38674"
_PREFERRED = ("Q4_K_M", "Q4_0", "Q8_0")
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:[:/](?P<choice>.+))?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


def default_template() -> str:
    """Return the default model's chat template. SmolLM2's own template leaves tools out."""
    return Path(__file__).with_name("smollm2.jinja").read_text(encoding="utf-8")


def locate(name: str) -> Path:
    """The file for `name`: a path, `owner/repository`, or that with `:QUANTISATION` or `/file.gguf`."""
    if name == DEFAULT:
        return _cached(name, _build_default)
    path, hub = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    if path.is_file():
        return path
    if not hub or hub["repository"].endswith(".gguf") or (name.endswith(".gguf") and path.parent.is_dir()):
        raise UserError(
            f"There is no model file {name!r}. After 'local:', give the path of a .gguf file or a "
            "Hugging Face repository such as 'owner/name:Q4_K_M'; or write just 'local'."
        )
    return _cached(name, lambda scratch: _fetch_gguf(hub["repository"], hub["choice"], scratch))


def choose_files(repository: str, files: Iterable[str], choice: str | None) -> list[str]:
    """The one model among a repository's files that `choice` names, in all its shards."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file:  # a vision model's image encoder
            models.setdefault(_SHARD.sub("", file), []).append(file)
    for model, shards in models.items():
        if model in shards and len(shards) > 1:  # the same weights, both whole and split
            wants_shards = choice and _SHARD.search(choice)
            models[model] = [file for file in shards if file != model] if wants_shards else [model]
    if not models:
        raise UserError(
            f"{repository} has no .gguf file. Name a GGUF build, often found at {repository}-GGUF."
        )
    if len(models) == 1 and not choice:
        return models.popitem()[1]
    for wanted in [choice] if choice else _PREFERRED:
        ending = re.compile(rf"(^|[-_./]){re.escape(_SHARD.sub('', wanted))}(\.gguf)?$", re.IGNORECASE)
        if fits := [model for model in models if ending.search(model)]:
            return models[min(fits, key=len)]
    problem = f"has no file for {choice!r}" if choice else "has several models"
    raise UserError(
        f"{repository} {problem}. Write 'local:{repository}:FILE' with one of: {', '.join(models)}"
    )


def _cached(name: str, build: Callable[[Path], list[Path]]) -> Path:
    folder = cache_dir() / "models" / quote(name, safe="")
    scratch = Path(f"{folder}.partial")
    if not any(folder.glob("*.gguf")):
        from filelock import FileLock

        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{folder}.lock")
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            print(f"Waiting for another process to download {name}.", file=sys.stderr)
            lock.acquire()
        try:
            if not any(folder.glob("*.gguf")):
                shutil.rmtree(folder, ignore_errors=True)  # someone deleted the model and left its folder
                _publish(build(scratch), scratch / "finished", folder)
        finally:
            lock.release()
    shutil.rmtree(scratch, ignore_errors=True)  # every time, in case its builder was killed just before this
    return min(folder.glob("*.gguf"))  # llama.cpp finds the other shards from the first


def _publish(files: list[Path], staging: Path, folder: Path) -> None:
    staging.mkdir(exist_ok=True)
    for file in files:
        with file.open("r+b") as data:
            os.fsync(data.fileno())
        file.replace(staging / file.name)
    staging.rename(folder)


def _build_default(scratch: Path) -> list[Path]:
    from turnbuckle.llm.local._convert import SOURCE_FILES, convert

    print(f"Downloading {DEFAULT} once: 3.4 GB, kept as 1 GB in {scratch.parent}", file=sys.stderr)
    _download(DEFAULT, SOURCE_FILES, scratch, _DEFAULT_REVISION)
    target = scratch / "SmolLM2-1.7B-Instruct-Q4_0.gguf"
    convert(scratch, target, default_template())
    return [target]


def _fetch_gguf(repository: str, choice: str | None, scratch: Path) -> list[Path]:
    from huggingface_hub import model_info

    info = model_info(repository)
    files = choose_files(repository, [file.rfilename for file in info.siblings or ()], choice)
    print(f"Downloading {files[0]} once, into {scratch.parent}", file=sys.stderr)
    return _download(repository, files, scratch, info.sha)


def _download(repository: str, files: Iterable[str], scratch: Path, revision: str | None) -> list[Path]:
    from huggingface_hub import hf_hub_download

    for leftover in scratch.rglob("*.incomplete"):  # the hub's client neither resumes nor removes these
        leftover.unlink()
    # `local_dir` keeps the files out of the hub's own cache, where they would stay as a second copy.
    return [Path(hf_hub_download(repository, file, revision=revision, local_dir=scratch)) for file in files]

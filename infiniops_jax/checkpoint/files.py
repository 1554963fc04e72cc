"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infiniops_jax.checkpoint.hub import HubSnapshot, NotCachedError
from infiniops_jax.checkpoint.json_text import parse_json
from infiniops_jax.checkpoint.settings import Settings

SINGLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
GPTQ_CONFIG = "quantize_config.json"  # Older GPTQ checkpoints have their settings only here.
_LFS_POINTER = b"version https://git-lfs"
# Of the files that are read whole. A tokenizer's files grow with its vocabulary.
_MAX_MIB, _MAX_MIB_BY_NAME = 16, {"tokenizer.json": 256, "tokenizer_config.json": 64}


class ModelFiles:
    """The files of one checkpoint. It finds each by name, because folders hold stale shards."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"`revision` must be the name of a branch, a tag or a commit, got {revision!r}.")
        self.name, self.revision = os.fspath(model), revision
        self._folder, self._hub = Path(self.name).expanduser(), None
        if self._folder.is_dir():
            if revision:
                raise ValueError(f"`revision` is for a model on the hub, and {self.name!r} is a folder.")
        elif isinstance(model, os.PathLike) or self.name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"The model {self.name!r} is not a folder.")
        else:
            self._hub = HubSnapshot(self.name, revision)

    @property
    def is_on_hub(self) -> bool:
        return self._hub is not None

    def find(self, filename: str) -> Path | None:
        """None if the model has no such file. A `NotCachedError` if there is no telling."""
        try:
            path = self._hub.find(filename) if self._hub else self._folder / filename
        except NotCachedError:
            if self._has_substitute(filename):
                return None
            raise
        if not (path and path.is_file()):
            return None
        _check_file(path)
        return path

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise FileNotFoundError(f"The {'model' if self._hub else 'folder'} {self.name!r} has no {filename}.")

    def text(self, filename: str) -> str | None:
        path = self.find(filename)
        try:
            return path.read_text("utf-8-sig") if path else None
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} must be UTF-8 text: {error}.") from None

    @contextmanager
    def settings(self, filename: str, required: bool = False) -> Iterator[Settings]:
        """A JSON file's object, empty if the file is absent. A ValueError in the block gets its name."""
        path = self.require(filename) if required else self.find(filename)
        try:
            yield _read_object(path) if path else Settings()
        except ValueError as error:
            raise ValueError(f"{filename} of {self.name!r}: {error}.") from None

    def _has_substitute(self, filename: str) -> bool:
        """Whether the rest of the cache shows that a file which was never fetched is not needed."""
        if not self._hub or self._hub.is_listed(filename):
            return False
        if filename == SINGLE_FILE:
            return (self._hub.folder / SHARD_INDEX).exists()
        if filename == "special_tokens_map.json":  # A copy of what the tokenizer's config says.
            with self.settings("tokenizer_config.json") as settings:
                return any(settings.get(name) for name in ("bos_token", "eos_token"))
        # transformers fetches all of these along with the default template, and records no absence.
        return filename.startswith("additional_chat_templates/")


def _check_file(path: Path) -> None:
    size, limit = path.stat().st_size, _MAX_MIB_BY_NAME.get(path.name, _MAX_MIB)
    if path.suffix in (".json", ".jinja", ".py") and size > limit << 20:
        raise ValueError(f"{path} may have at most {limit} MiB, got {size:,} bytes.")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _read_object(path: Path) -> Settings:
    try:
        content = parse_json(path.read_bytes())  # From bytes, it takes any byte-order mark.
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"it must hold a JSON object, got {type(content).__name__}")
    return Settings(content)

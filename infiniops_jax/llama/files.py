"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from infiniops_jax.llama.settings import Settings

# A mirror may answer with any of these for a file or a model that it does not have.
_ABSENT = (401, 403, 404)
_LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    """Fetches each file by name. Mirrors may not serve listings, and folders hold stale shards."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(model), revision
        path = Path(self.name).expanduser()
        self._folder = path if path.is_dir() else None
        if not self._folder and (isinstance(model, os.PathLike) or self.name.startswith((".", "/", "~"))):
            raise FileNotFoundError(f"The model {self.name!r} is not a folder.")
        self.offline = not self._folder and not self._hub_answers()
        self._found: dict[str, Path] = {}  # Even for a cached file, the hub's client makes a request.

    def find(self, filename: str) -> Path | None:
        try:
            return self.require(filename)
        except FileNotFoundError:
            return None

    def require(self, filename: str) -> Path:
        if filename in self._found:
            return self._found[filename]
        path = self._folder / filename if self._folder else self._download(filename)
        if not path.is_file():
            raise FileNotFoundError(f"The folder {self.name!r} has no {filename}.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        self._found[filename] = path
        return path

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

    def _hub_answers(self) -> bool:
        """Asked once, because each download would retry for half a minute before it gave up."""
        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json"))
        except HFValidationError:
            raise FileNotFoundError(f"The model {self.name!r} is neither a folder nor a hub name.") from None
        except HfHubHTTPError as error:
            # A proxy answers for a hub that is down. With nothing in the cache, retrying is all there is.
            is_cached = isinstance(try_to_load_from_cache(self.name, "config.json"), str)
            return error.response.status_code < 500 or not is_cached
        except Exception:  # The classes for a failed connection vary with the hub's version.
            return False
        return True

    def _download(self, filename: str) -> Path:
        try:
            return Path(
                hf_hub_download(self.name, filename, revision=self._revision, local_files_only=self.offline)
            )
        except Exception as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if self.offline:
                raise FileNotFoundError(
                    f"Cannot reach {constants.ENDPOINT}, and {filename} of {self.name!r} is not in the cache."
                ) from error
            if response is not None and response.status_code in _ABSENT:
                raise FileNotFoundError(
                    f"{self.name!r} is not a folder, and the hub has no {filename} for it "
                    f"(HTTP {response.status_code}). Check the name, or run `hf auth login` if it is gated."
                ) from error
            raise OSError(f"Could not download {filename} of {self.name!r}: {error}") from error


def _read_object(path: Path) -> Settings:
    try:
        content = json.loads(path.read_bytes())  # From bytes, it takes any byte-order mark.
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"it must hold a JSON object, got {type(content).__name__}")
    return Settings(content)

"""One commit of a model on the Hugging Face hub, fetched by file name: a mirror may serve no listing."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    FileMetadataError,
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

_CONFIG = "config.json"


class NotCachedError(OSError):
    """The hub cannot be asked, and the cache has neither the file nor a record that there is none."""


class HubSnapshot:
    """The files of one commit, from the cache or else from the hub."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._label = f"{name!r} at revision {revision!r}" if revision else repr(name)
        self._outage: Exception | None = None  # Why only the cache is used.
        self.folder = self._resolve().parent
        self._commit = self.folder.name
        # Files that a mirror lacked. They are kept apart from the client's own records, which last for ever.
        self._not_served = self.folder.parent.parent / ".not_served" / self._commit

    def find(self, filename: str) -> Path | None:
        """None if the commit has no such file."""
        if (cached := try_to_load_from_cache(self._name, filename, revision=self._commit)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        is_listed = self.is_listed(filename)
        if is_listed is False:
            return None
        if not self._outage:
            return self._download(filename)
        # Every repository has a .gitattributes, and only a download of the whole fetches it.
        # Such a download may still have ended before the weights did.
        is_whole = (self.folder / ".gitattributes").exists() and ".safetensors" not in filename
        if not is_listed and (is_whole or (self._not_served / filename).exists()):
            return None
        raise NotCachedError(
            f"{self._explain(self._outage, filename)} Load the model once while the hub answers, "
            f"or pass the folder {self.folder} to use only the files that it has."
        ) from self._outage

    def _resolve(self) -> Path:
        """The `config.json` of the revision's commit.

        `hf_hub_download` alone would not say that it fell back on the cache, and would then retry
        for half a minute for each file that the model does not have.
        """
        try:
            cached = try_to_load_from_cache(self._name, _CONFIG, revision=self._revision)
        except HFValidationError:
            raise FileNotFoundError(f"The model {self._name!r} is neither a folder nor a hub name.") from None
        config = Path(cached) if isinstance(cached, str) else None
        try:
            commit = get_hf_file_metadata(
                hf_hub_url(self._name, _CONFIG, revision=self._revision)
            ).commit_hash
            if not commit:
                raise FileMetadataError("its answer names no commit")
            if config and config.parent.name == commit:
                return config
        except Exception as error:  # The classes for a failed connection vary with the client's version.
            if config or not _is_busy(
                error
            ):  # With nothing cached, a busy hub is worth the client's retries.
                self._outage = error
                if config and not isinstance(error, RevisionNotFoundError | RemoteEntryNotFoundError):
                    return config
                raise self._explain(error, _CONFIG) from error
        try:
            return Path(hf_hub_download(self._name, _CONFIG, revision=self._revision))
        except Exception as error:
            raise self._explain(error, _CONFIG) from error

    def is_listed(self, filename: str) -> bool | None:
        """By the listing that `snapshot_download` leaves in the cache. None without one."""
        try:
            return any(
                file.path == filename for file in get_cached_repo_tree(self._name, revision=self._commit)
            )
        except CachedRepoTreeNotFoundError:
            return None

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(hf_hub_download(self._name, filename, revision=self._commit))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            if not _mirror_lacks_file(error):
                raise self._explain(error, filename) from error
        with suppress(OSError):  # The cache may be read-only.
            (self._not_served / filename).parent.mkdir(parents=True, exist_ok=True)
            (self._not_served / filename).touch()
        return None

    def _explain(self, error: Exception, filename: str) -> OSError:
        hub, response = constants.ENDPOINT, _response(error)
        not_cached = f"{filename} of {self._label} is not in the cache."
        if isinstance(error, GatedRepoError):
            return PermissionError(
                f"The model {self._name!r} is gated, so the hub withholds {filename}. Ask for access at "
                f"{hub}/{self._name}, then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, RevisionNotFoundError):
            return FileNotFoundError(
                f"The model {self._name!r} has no revision {self._revision or 'main'!r}."
            )
        if response is None:
            if not self._outage:
                return OSError(f"Could not download {filename} of {self._label}: {error}")
            return FileNotFoundError(f"Cannot reach {hub} ({_cause(error)}), and {not_cached}")
        status = response.status_code
        if status == 403:
            return PermissionError(
                f"The hub refused {filename} of {self._label} (HTTP 403). Check the name. If the model is "
                "gated or private, run `hf auth login` with a token that may read it."
            )
        if status in (401, 404):  # To a stranger, the hub answers 401 for a model that does not exist.
            return FileNotFoundError(
                f"{self._label} is not a folder, and the hub has no {filename} for it (HTTP {status}). "
                "Check the name, or run `hf auth login` if it is private or gated."
            )
        return OSError(f"{hub} answered with HTTP {status}, and {not_cached}")


def _cause(error: Exception) -> str:
    return "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(error).partition("\n")[0]


def _response(error: Exception) -> Any:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _is_busy(error: Exception) -> bool:
    response = _response(error)
    return response is not None and (response.status_code == 429 or response.status_code >= 500)


def _mirror_lacks_file(error: Exception) -> bool:
    """A mirror that serves the model's config refuses a file that it does not have, and gives no reason."""
    response = _response(error)
    return (
        response is not None
        and response.status_code in (401, 403, 404)
        and response.request.method == "HEAD"
        and "X-Error-Code" not in response.headers
    )

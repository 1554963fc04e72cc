"""The `--output` file: one result a line, appended as each ends, from which a rerun goes on.

Every later release must open these files. docs/command-line.md defines the format.
"""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from infiniops_jax.checkpoint.json_text import parse_json
from infiniops_jax.cli.plan import Slot
from infiniops_jax.cli.request_hash import NEUTRAL, RequestHashes
from infiniops_jax.cli.sampling_flags import flag_of

VERSION = 1
MAX_LINE_BYTES = 1_000_000_000  # A million tokens take about 35 MB, or 700 MB with 20 `top_logprobs`.
_LINE_START = b'{"version": %d, "hash": "' % VERSION
_DEFAULTED = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
Defaults = Mapping[str, float]


def model_fields(
    model: str, revision: str | None, quantization: str | None, tokenizer: str | None
) -> dict[str, str | None]:
    """The fields of a line that say which model made it."""

    def absolute(name: str | None) -> str | None:
        is_folder = name is not None and (folder := Path(name).expanduser()).is_dir()
        return str(folder.resolve()) if is_folder else name

    return {
        "model": absolute(model),
        "revision": revision,
        "quantization": quantization,
        "tokenizer": absolute(tokenizer),
    }


class ResultsFile:
    """An open `--output` file, locked and checked. Nothing in it changes before `prepare_to_append`."""

    def __init__(self, name: str, hashes: RequestHashes, model: Mapping[str, str | None]) -> None:
        self.name, self._path = name, Path(name).expanduser().resolve()
        self._hashes, self._plan, self._model = hashes, hashes.plan, model
        self.done: set[Slot] = set()
        self._made_with: list[tuple[int, int, Defaults]] = []  # Each answer's line, prompt and defaults.
        self._failed_lines: set[int] = set()
        self._whole_bytes = 0  # Where a torn last line starts.
        if name == "-" or (self._path.exists() and not self._path.is_file()):
            raise ValueError(f"--output must be a regular file, got {name!r}. For stdout, use --json.")
        self._file: BinaryIO = self._path.open("a+b")
        try:
            self._lock()
            self._read()
        except BaseException:
            self.close()
            raise

    def require_defaults(self, defaults_of: Callable[[int], Defaults]) -> None:
        """Refuses answers whose unset options had other values than the model gives them now."""
        for number, index, theirs in self._made_with:
            ours, given = defaults_of(index), self._plan.options(index)
            if names := [key for key in _DEFAULTED if key not in given and theirs.get(key) != ours.get(key)]:
                raise self._refusal(
                    number,
                    f"it was made with {_as_flags(names, theirs)}, and the model's defaults in "
                    f"generation_config.json are {_as_flags(names, ours)}. To go on, pass the former",
                )

    def prepare_to_append(self) -> None:
        """Drops a torn last line, and the failed results, whose prompts run again."""
        if self._file.seek(0, os.SEEK_END) > self._whole_bytes:
            self._file.truncate(self._whole_bytes)
        if self._whole_bytes and os.pread(self._file.fileno(), 1, self._whole_bytes - 1) != b"\n":
            self._write(b"\n")
        if self._failed_lines:
            self._replace_without_failures()

    def append(self, record: Mapping[str, Any], defaults: Defaults) -> None:
        header = {"hash": self._hashes.of(record["index"], defaults), **self._model, "defaults": defaults}
        line = {"version": VERSION, **{key: value for key, value in header.items() if value}, **record}
        self._write(f"{json.dumps(line, allow_nan=False)}\n".encode())

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def _lock(self) -> None:
        """The system releases the lock however the process ends."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another job may have replaced the file since it was opened.
            is_free = os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except BlockingIOError:
            is_free = False
        if not is_free:
            raise ValueError(
                f"Another job is writing to {self.name}. Wait for it, or choose another --output."
            )

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return enumerate(iter(partial(self._file.readline, MAX_LINE_BYTES + 1), b""), 1)

    def _read(self) -> None:
        for number, line in self._lines():
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes")
                record = _parse(line)
                if record is None and self._is_torn(line):
                    return
                if line.strip():
                    self._check(record)
                    if record["finish_reason"] == "error":
                        self._failed_lines.add(number)
                    else:
                        self.done.add(Slot(record["index"], record.get("sample", 0)))
                        self._made_with.append((number, record["index"], record.get("defaults", {})))
            except ValueError as error:
                raise self._refusal(number, str(error)) from None
            self._whole_bytes += len(line)

    def _refusal(self, number: int, reason: str) -> ValueError:
        return ValueError(
            f"Line {number} of {self.name}: {reason}. The file is unchanged. "
            "To start a new job, choose another --output."
        )

    def _is_torn(self, line: bytes) -> bool:
        """Whether it is a write that was cut short. A file that may be someone else's has no such line."""
        if line.endswith(b"\n"):
            return False
        if version := re.match(rb'\{"version": (\d{1,9}),', line):
            _check_version(int(version[1]))
        if self.done or self._failed_lines:
            return line.startswith((b"{", b"\0"))  # A power cut can leave zeros.
        return _LINE_START.startswith(line[: len(_LINE_START)])

    def _check(self, record: Any) -> None:
        if isinstance(record, dict) and type(record.get("version")) is int:
            _check_version(record["version"])
        if not _is_result(record):
            raise ValueError("it is not a result that --output wrote")
        index, count = record["index"], len(self._plan.entries)
        if not 0 <= index < count:
            raise ValueError(f"it answers the prompt of index {index}, and this job has {count} prompts")
        for key, ours in self._model.items():
            if (theirs := record.get(key)) != ours:
                raise ValueError(f"it comes from the {key} {theirs!r:.200}, and this job has {ours!r}")
        if record["hash"] != self._hashes.of(index, record.get("defaults", {})):
            raise ValueError(f"it answers another prompt, or other options, than this job's of index {index}")
        if not 0 <= (sample := record.get("sample", 0)) < (n := self._plan.params[index].n):
            raise ValueError(f"it is sample {sample} of the prompt of index {index}, whose `n` is {n}")

    def _replace_without_failures(self) -> None:
        """Renames a finished copy over the file, so that a kill at any time loses no answer."""
        descriptor, copy_name = tempfile.mkstemp(prefix=f"{self._path.name}.", dir=self._path.parent)
        copy = os.fdopen(descriptor, "ab")
        try:
            fcntl.flock(copy, fcntl.LOCK_EX)
            copy.writelines(line for number, line in self._lines() if number not in self._failed_lines)
            copy.flush()
            os.fsync(descriptor)
            shutil.copymode(self._path, copy_name)
            os.replace(copy_name, self._path)
            self._file, copy = copy, self._file  # type: ignore[assignment]
        finally:
            Path(copy_name).unlink(missing_ok=True)
            copy.close()


def _is_result(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    record = {"sample": 0, "defaults": {}, **record}
    types: dict[str, type] = {"hash": str, "model": str, "finish_reason": str, "defaults": dict}
    types |= dict.fromkeys(["version", "index", "sample"], int)
    return (
        all(type(record.get(key)) is kind for key, kind in types.items())
        and record["version"] == VERSION
        and all(
            key in _DEFAULTED and type(value) in (int, float) for key, value in record["defaults"].items()
        )
    )


def _as_flags(names: list[str], values: Defaults) -> str:
    return " ".join(f"{flag_of(name)} {values.get(name, NEUTRAL[name])}" for name in names)


def _parse(line: bytes) -> Any:
    try:
        return parse_json(line)
    except ValueError:
        return None


def _check_version(version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"it has version {version} of the results format, and this release reads up to {VERSION}. "
            "A newer infiniops-jax can go on with it"
        )

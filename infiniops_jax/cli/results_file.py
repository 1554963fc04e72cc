"""The `--output` file: one result a line, appended as each ends, from which a rerun goes on.

Every later release must open these files. docs/command-line.md defines the format.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from infiniops_jax.checkpoint.json_text import parse_json
from infiniops_jax.cli.entries import Entry
from infiniops_jax.llama import Chat

VERSION = 1
MAX_LINE_BYTES = 100_000_000  # A million new tokens take about 35 MB.
_LINE_START = b'{"version": %d, "hash": "' % VERSION
# A part of the format, whatever the defaults become. An option at such a value stays out of the hash.
_NEUTRAL = {"temperature": 0, "top_k": 0, "top_p": 1, "stop": [], "ignore_eos": False}


def request_hash(entry: Entry, flag_options: Mapping[str, Any], no_chat_template: bool) -> str:
    """Of what the user asked for. It needs no model, and an option that is not used leaves it as it is."""
    request = {**flag_options, **entry.options, "id": entry.id}
    request["stop"] = sorted(set(request.get("stop") or ()))
    if "seed" in entry.options:  # It gives other draws than the same number in --seed.
        request["prompt_seed"] = request.pop("seed")
    match entry.prompt:
        case Chat(messages=messages, variables=variables):
            request |= {"messages": messages, "chat_template_kwargs": variables or None}
        case str(text):
            request |= {"prompt": text, "no_chat_template": no_chat_template or None}
        case ids:
            request["token_ids"] = ids
    used = {key: value for key, value in request.items() if value not in (None, _NEUTRAL.get(key))}
    return hashlib.sha256(json.dumps(used, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


class ResultsFile:
    """An open `--output` file, locked and checked. Nothing in it changes before `prepare_to_append`."""

    def __init__(
        self, name: str, hashes: Sequence[str], model: str, revision: str | None, quantization: str | None
    ) -> None:
        self.name, self._path, self._hashes = name, Path(name).expanduser().resolve(), hashes
        folder = Path(model).expanduser()
        self._model = {"model": str(folder.resolve()) if folder.is_dir() else model}
        for key, value in (("revision", revision), ("quantization", quantization)):
            if value is not None:
                self._model[key] = value
        self.done: set[int] = set()  # The indices of the prompts that have an answer.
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

    def prepare_to_append(self) -> None:
        """Drops a torn last line, and the failed results, whose prompts run again."""
        if self._file.seek(0, os.SEEK_END) > self._whole_bytes:
            self._file.truncate(self._whole_bytes)
        if self._whole_bytes and os.pread(self._file.fileno(), 1, self._whole_bytes - 1) != b"\n":
            self._write(b"\n")
        if self._failed_lines:
            self._replace_without_failures()

    def append(self, record: Mapping[str, Any]) -> None:
        line = {"version": VERSION, "hash": self._hashes[record["index"]], **self._model, **record}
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
                        self.done.add(record["index"])
            except ValueError as error:
                raise ValueError(
                    f"Line {number} of {self.name}: {error}. The file is unchanged. "
                    "To start a new job, choose another --output."
                ) from None
            self._whole_bytes += len(line)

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
        fields = {"version": int, "hash": str, "model": str, "index": int, "finish_reason": str}
        is_result = isinstance(record, dict) and all(type(record.get(k)) is t for k, t in fields.items())
        if not is_result or record["version"] != VERSION:
            raise ValueError("it is not a result that --output wrote")
        index, count = record["index"], len(self._hashes)
        if not 0 <= index < count:
            raise ValueError(f"it answers the prompt of index {index}, and this job has {count} prompts")
        if record["hash"] != self._hashes[index]:
            raise ValueError(f"it answers another prompt, or other options, than this job's of index {index}")
        for key in ("model", "revision", "quantization"):
            if (theirs := record.get(key)) != (ours := self._model.get(key)):
                raise ValueError(f"it comes from the {key} {theirs!r:.200}, and this job has {ours!r}")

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

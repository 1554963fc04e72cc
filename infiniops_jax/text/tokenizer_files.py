"""The files that a tokenizer was made from. They are kept in memory, so that saving needs no folder."""

import json
from contextlib import suppress
from pathlib import Path

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.hub import NotCachedError
from infiniops_jax.text.chat_template import TEMPLATE_FILES

_READ = "tokenizer.json", "tokenizer_config.json", *TEMPLATE_FILES.values()
_TOKEN_MAP = "special_tokens_map.json"
# transformers reads these too, so another tokenizer's must not stay beside ours.
_OTHERS = (
    *(_TOKEN_MAP, "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model", "tekken.json"),
    *("chat_template.json", "additional_chat_templates/*.jinja"),
)


class TokenizerFiles:
    """A copy of a tokenizer's files and of its chat templates."""

    def __init__(self, files: ModelFiles, reads_token_map: bool) -> None:
        self._contents: dict[str, bytes | None] = {}
        self._not_cached: str | None = None
        try:
            for name in (*_READ, _TOKEN_MAP) if reads_token_map else _READ:
                self._contents[name] = _read(files.find(name))
        except NotCachedError as error:  # Only saving needs them all.
            self._not_cached = str(error)

    def changes_to(self, folder: Path) -> dict[str, bytes | None]:
        """What makes this the folder's tokenizer: the files to write, and `None` for those to remove."""
        if self._not_cached:
            raise NotCachedError(self._not_cached)
        if folder.is_dir():
            with suppress(ValueError):  # A damaged file is not ours.
                there = ModelFiles(folder)
                if all(_read(there.find(name)) == content for name, content in self._contents.items()):
                    return dict(self._contents)  # Its other files belong to this tokenizer.
        stale = (path.relative_to(folder).as_posix() for pattern in _OTHERS for path in folder.glob(pattern))
        return dict.fromkeys(stale) | self._contents


def _read(path: Path | None) -> bytes | None:
    """In UTF-8 with no byte-order mark, which is all that transformers reads."""
    if path is None:
        return None
    data = path.read_bytes()
    encoding = json.detect_encoding(data) if path.suffix == ".json" else "utf-8-sig"
    return data if encoding == "utf-8" else data.decode(encoding).encode()

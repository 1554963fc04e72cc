"""Makes a byte-level BPE tokenizer of Llama 3's size, for a model that has random weights and none."""

import json
import random
import string
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPECIAL = ["<|begin_of_text|>", "<|end_of_text|>", *(f"<|reserved_{index}|>" for index in range(254))]
_CYRILLIC, _CHINESE = ([*map(chr, range(*ends))] for ends in ((0x430, 0x450), (0x4E00, 0x9FA0, 8)))


def _words() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        if (kind := rng.random()) < 0.1:
            yield "".join(rng.choices(_CHINESE, k=2))
        else:
            letters = rng.choices(_CYRILLIC if kind < 0.2 else string.ascii_lowercase, k=rng.randint(2, 10))
            yield rng.choice(["", " ", " "]) + "".join(letters)


def write_tokenizer(folder: Path, size: int) -> None:
    """Its tokens are the prefixes of random words. About one in 300 is a part of a character."""
    speller = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ids = {byte: index for index, byte in enumerate(sorted(speller.alphabet()))}
    merges: list[tuple[str, str]] = []
    spelled: dict[str, str] = {}
    ordinary = size - len(_SPECIAL)

    def merged(parts: list[str]) -> str:
        token = parts[0]
        for part in parts[1:]:
            if token + part not in ids and len(ids) < ordinary:
                ids[token + part] = len(ids)
                merges.append((token, part))
            token += part
        return token

    words = _words()
    while len(ids) < ordinary:
        for character in (word := next(words)):
            if character not in spelled:
                spelled[character] = merged(list(speller.pre_tokenize_str(character)[0][0]))
        merged([spelled[character] for character in word])

    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = speller, decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": _SPECIAL[0], "eos_token": _SPECIAL[1], "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))

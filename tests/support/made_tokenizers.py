"""Tiny tokenizers of each kind that checkpoints have, and answers without a model."""

import json

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.engine.request import Request
from infiniops_jax.llama import SamplingParams
from infiniops_jax.llama.completion import Completion
from infiniops_jax.llama.prompts import Chat, token_ids
from infiniops_jax.text.tokenizer import Tokenizer

SENTENCEPIECE = ["prepend", "metaspace first", "metaspace always"]
KINDS = ["byte level", *SENTENCEPIECE]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_response>", "</tool_response>"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def backend(kind, special=SPECIAL, added=TAGS, **flags):
    """A tokenizer of the `tokenizers` library. `flags` are for its special tokens."""
    if kind == "byte level":
        made = tokenizers.Tokenizer(_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ"))
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
    else:
        symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
        made = tokenizers.Tokenizer(_bpe(symbols, "▁", byte_fallback=True))
        if kind == "prepend":
            made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        else:
            made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind.split()[1], split=False)
            made.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    made.add_special_tokens([AddedToken(text, **{"normalized": False, **flags}) for text in special])
    made.add_tokens([AddedToken(text, normalized=False) for text in added])
    if "<s>" in special:
        begin = [("<s>", made.token_to_id("<s>"))]
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=begin)
    return made


def _bpe(symbols, space, **options):
    words = [space + word for word in ("red", "fox", "ran")] + ["<|", "|>"]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces = [*symbols, *map("".join, merges)]
    return models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, **options)


def load(folder, made, template=CHATML, **settings):
    """Saves `made` in `folder`, and reads it as `LLM` does."""
    made.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "chat_template": template, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder / "tokenizer.json", ModelFiles(folder))


def ids_of(made, *pieces):
    """Each piece is a token's spelling, or bytes that take a token each."""
    ids = []
    for piece in pieces:
        if isinstance(piece, str):
            ids.append(made.token_to_id(piece.replace(" ", "Ġ" if made.token_to_id("Ġ") else "▁")))
        elif made.token_to_id("Ġ"):
            ids += [made.token_to_id(_BYTE_LEVEL[byte]) for byte in piece]
        else:
            ids += [made.token_to_id(f"<0x{byte:02X}>") for byte in piece]
    return ids


_HIDDEN = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]


def chat_ids(tokenizer, messages, **variables):
    """The ids that `chat` runs."""
    return list(token_ids(Chat(messages, variables), tokenizer, 10**6, 10**6))


def user(content):
    return {"role": "user", "content": content}


def answer(tokenizer, prompt, new_tokens, stops=(), is_chat=False, end_tokens=(), ignore_eos=False):
    """The result if a model gives `new_tokens`. Checks that a stream gives the same text."""
    end_tokens, results = tokenizer.end_tokens.union(end_tokens), []
    for streams in (False, True):
        request = Request(prompt, len(new_tokens), frozenset() if ignore_eos else end_tokens)
        completion = Completion(request, tokenizer, is_chat, SamplingParams(stop=stops), end_tokens)
        stream, shown = completion.new_text_stream() if streams else None, []
        for token in new_tokens:
            if not request.finish_reason:
                request.add(token, 0.0)
                if stream:
                    stream.add(token)
                    shown.append(stream.text)
        results.append(completion.result())
    stream.finish()
    assert results[0] == results[1]
    assert stream.text == results[0].text
    assert all(stream.text.startswith(text) for text in shown)
    return results[0]

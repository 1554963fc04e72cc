import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from infiniops_jax.llama.text import TextStream

TEXTS = st.text("ab é€😀", max_size=14)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    TEXTS, st.lists(st.text("ab é€", min_size=1, max_size=3), max_size=3), st.randoms(use_true_random=True)
)
def test_it_shows_only_the_start_of_the_final_text_and_stops_at_the_first_chance(text, stops, random):
    whole = text.encode()
    cuts = sorted(random.sample(range(len(whole)), random.randint(0, len(whole))))
    pieces = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    stream = TextStream(lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace"), stops)
    shown, expected = [], text
    for token in range(len(pieces)):
        so_far = b"".join(pieces[: token + 1]).decode(errors="ignore")
        found = [so_far.index(stop) for stop in stops if stop in so_far]
        assert stream.add(token) == bool(found)
        shown.append(stream.text)
        if found:
            expected = so_far[: min(found)]
            break
        assert len(so_far) - len(stream.text) < max(map(len, stops), default=1)
    stream.finish()
    assert stream.text == expected
    assert all(expected.startswith(part) for part in shown)


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (["▁a", "▁b", "<s>", "▁a", "▁", "▁b"], "a b a  b"),
        (["▁", "▁a"], " a"),
        (["▁a", "<0xC3>", "<0xA9>", "<0xC3>", "<0xA9>", "▁b"], "aéé b"),
        (["▁a", "<0xC3>"], "a\ufffd"),
        (["<0xA9>", "▁a"], "\ufffd a"),
    ],
)
def test_sentencepiece_keeps_its_spaces_and_bytes(tokens, text):
    vocabulary = {token: index for index, token in enumerate(sorted({*tokens, "<s>"}))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(["<s>"])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    stream, ids = TextStream(tokenizer.decode, ()), [vocabulary[token] for token in tokens]
    for token in ids:
        stream.add(token)
    stream.finish()
    assert stream.text == text == tokenizer.decode(ids)

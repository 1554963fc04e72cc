"""How new tokens become text. `answer` also checks that `text` and a stream agree."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models

from infiniops_jax.engine.request import Request
from infiniops_jax.llama import SamplingParams
from infiniops_jax.llama.completion import Completion
from support.checkpoints import edit_json
from support.made_tokenizers import KINDS, SENTENCEPIECE, answer, backend, ids_of, load

BROKEN = "\N{REPLACEMENT CHARACTER}"
CAT, FOX = "猫".encode(), "🦊".encode()


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def made(kind):
    return backend(kind)


@pytest.fixture(scope="module")
def tokenizer(made, tmp_path_factory):
    return load(tmp_path_factory.mktemp("tokenizer"), made, eos_token="<|im_end|>")


@pytest.fixture
def complete(made, tokenizer):
    def complete(*pieces, prompt=("<s>", " red"), **options):
        return answer(tokenizer, ids_of(made, *prompt), ids_of(made, *pieces), **options)

    return complete


@pytest.mark.parametrize("prompt", [["<s>", " red"], [" red", "</s>", "<s>"], ["<s>", CAT], ["<s>", " "]])
def test_a_completion_keeps_its_first_space(complete, prompt):
    assert complete(" fox", " ran", prompt=prompt).text == " fox ran"
    assert complete("<s>", " fox", prompt=prompt).text == " fox"
    stopped = complete(" fox", " ran", prompt=prompt, stops=[" fox"])
    assert (stopped.text, stopped.finish_reason, len(stopped.token_ids)) == ("", "stop", 1)


def test_a_text_begins_without_the_space_that_sentencepiece_adds(complete, kind):
    space = "" if kind in SENTENCEPIECE else " "
    assert complete(" fox", " ran", is_chat=True).text == space + "fox ran"
    assert complete(" fox", " ran", prompt=["<s>"]).text == space + "fox ran"
    assert complete(" ", " fox", "<s>", " ", " ran", is_chat=True).text == space + " fox  ran"


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_cut_inside_a_character_drops_only_that_character(complete, cut):
    assert complete(b"\n", CAT, FOX[:cut]).text == "\n猫"
    assert complete(b"\n", CAT, FOX[:cut], stops=["猫!"]).text == "\n猫"


@pytest.mark.parametrize("stray", [b"\x80", b"\xff", b"\xe7", FOX[:3]])
def test_a_stray_byte_spoils_only_itself(complete, stray):
    assert complete(stray, b"\n", CAT).text == BROKEN + "\n猫"
    stopped = complete(stray, b"\n", CAT, stops=["\n"])
    assert (stopped.text, stopped.finish_reason, len(stopped.token_ids)) == (BROKEN, "stop", len(stray) + 1)


def test_a_replacement_character_that_the_model_wrote_is_text(complete):
    assert complete("a", BROKEN.encode()).text == "a" + BROKEN


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_may_end_inside_a_character(complete, cut):
    prompt = ["<s>", CAT, FOX[:cut]]
    assert complete(FOX[cut:], " ran", prompt=prompt).text == "🦊 ran"
    assert complete(" ran", b"\x80", prompt=prompt).text == " ran" + BROKEN


def test_the_tokenizers_end_token_ends_a_request(complete, made):
    result = complete(" fox", "<|im_end|>", " ran")
    assert (result.text, result.finish_reason) == (" fox", "stop")
    assert result.token_ids == ids_of(made, " fox", "<|im_end|>")


@pytest.mark.parametrize(
    ("file", "named", "end"),
    [
        ("tokenizer_config.json", {"content": "</think>"}, ["</think>"]),
        ("tokenizer_config.json", "!", ["!"]),
        ("special_tokens_map.json", "</s>", ["</s>"]),
        ("tokenizer_config.json", "<not a token>", []),
        ("tokenizer_config.json", None, []),
    ],
)
def test_each_way_to_name_the_end_token(tmp_path, file, named, end):
    made = backend("byte level")
    edit_json(tmp_path / file, eos_token=named)
    tokenizer = load(tmp_path, made, **{"eos_token": named} if file == "tokenizer_config.json" else {})
    assert tokenizer.end_tokens == set(ids_of(made, *end))
    assert tokenizer.decode(ids_of(made, "a", *end)) == "a"


@pytest.mark.parametrize("end", ["</think>", "!"])
def test_an_end_token_is_never_text(complete, made, end):
    ends = ids_of(made, end)
    assert complete(" fox", end, " ran", end_tokens=ends).text == " fox"
    assert complete(" fox", end, " ran", end_tokens=ends, ignore_eos=True).text == " fox ran"
    assert complete(" fox", end, " ran", end_tokens=ends, ignore_eos=True, stops=[end]).text == " fox"


@pytest.mark.parametrize(
    ("stops", "text", "tokens"),
    [
        (["<|im_start|>"], " fox\n", 3),
        (["\n<|im_start|> red"], " fox", 4),
        (["<|im_start|> ran", "<|im_end|>"], " fox\n red", 5),
        (["<|im_start|> ran", "\n red"], " fox", 4),  # Other stops see the text, which has no special token.
        (["<|im_start|> red", "ed"], " fox\n", 4),
        (["<|im_start|> ran", "im", "<", "|>"], " fox\n red ran", 6),
    ],
)
def test_a_stop_may_spell_a_special_token(complete, stops, text, tokens):
    pieces = " fox", b"\n", "<|im_start|>", " red", "<|im_end|>", " ran"
    result = complete(*pieces, stops=stops, ignore_eos=True)
    assert (result.text, len(result.token_ids)) == (text, tokens)
    assert complete("a", b"<|im_start|>", "b", stops=["<|im_start|>"]).text == "a"


def test_random_bytes_and_stops(made, tokenizer):
    """The text stops at the first chance, and a stream holds back only what may become a stop."""
    draw = random.Random(0)
    units = [b"a", b"b", b"\n", "é".encode(), CAT, FOX, b"\x80", FOX[:2], b"\xed\xa0"]
    for _ in range(200):
        data = b"".join(draw.choices(units, k=draw.randint(0, 12))) + b"."
        stops = ["".join(draw.choices("ab\né猫", k=draw.randint(1, 3))) for _ in range(draw.randint(0, 3))]
        expected, length = data.decode(errors="replace"), len(data)
        for end in reversed(range(len(data) + 1)):
            so_far = data[:end].decode(errors="replace")
            if found := [so_far.index(stop) for stop in stops if stop in so_far]:
                expected, length = so_far[: min(found)], end
        result = answer(tokenizer, ids_of(made, "a"), ids_of(made, data), stops)
        assert (result.text, len(result.token_ids)) == (expected, length), (data, stops)


def test_a_stream_holds_back_only_what_may_become_a_stop(made, tokenizer):
    request = Request(ids_of(made, "a"), 99)
    stream, shown = (
        Completion(
            request, tokenizer, False, SamplingParams(stop=["aab", "c</s>"]), frozenset()
        ).new_text_stream(),
        [],
    )
    for token in ids_of(made, *"aaacd", CAT):
        stream.add(token)
        shown.append(stream.read())
    assert shown == ["", "", "a", "aa", "cd", "", "", "猫"]


def test_decode_undoes_encode(made, tokenizer):
    text = "red  fox\n猫🦊 café"
    assert tokenizer.encode(text) == made.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode([*ids_of(made, "<think>", "<s>"), 10**6]) == "<think>"


def test_an_added_token_is_not_read_as_bytes(tmp_path):
    made = backend("byte level", added=["café"])
    assert load(tmp_path, made).decode(made.encode("a café").ids) == "a café"


@pytest.mark.parametrize(
    ("decoder", "pieces", "text"),
    [
        (None, ["red", "fox", "ran"], " fox ran"),
        (decoders.Metaspace(), ["▁red", "▁fox", "es"], " foxes"),
        (decoders.WordPiece(), ["red", "fox", "##es", ".", "ran"], " foxes. ran"),
        (decoders.BPEDecoder("</w>"), ["red</w>", "fox", "es</w>", "ran</w>"], " foxes ran"),
        (
            decoders.Sequence([decoders.Replace("_", " "), decoders.Fuse(), decoders.Strip(" ", 0, 1)]),
            ["red_", "fox_", "ran_"],
            " fox ran",
        ),
    ],
)
def test_other_decoders(tmp_path, decoder, pieces, text):
    made = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    if decoder:
        made.decoder = decoder
    tokenizer, ids = load(tmp_path, made), list(range(len(pieces)))
    assert answer(tokenizer, ids[:1], ids[1:]).text == text
    assert tokenizer.decode(ids) == made.decode(ids) == "red" + text

"""The perplexity benchmark, against transformers' own loss."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from measures import load
from tokenizers import Tokenizer

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]

TEXT = "Water boils at a lower temperature on a high mountain, where the air is thin."


@pytest.fixture
def measure(checkpoint, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    (tmp_path / "text").write_text(TEXT)
    arguments = [str(tmp_path / "text"), "--model", str(checkpoint), "--dtype", "float32", "--window", "20"]
    return lambda *more: importlib.import_module("perplexity").main([*arguments, *more])


def test_both_figures_are_the_exponential_of_transformers_loss(measure, checkpoint, capsys):
    measure("--windows", "3", "--transformers")
    figures = re.findall(r"perplexity (\S+) over 57 tokens", capsys.readouterr().out)

    tokens = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(TEXT).ids
    windows = torch.tensor(tokens[:60]).view(3, 20)
    expected = load(checkpoint, "float32")(windows, labels=windows).loss.exp().item()
    assert [float(figure) for figure in figures] == pytest.approx([expected] * 2, rel=2e-4)


def test_too_short_a_text_is_refused(measure):
    with pytest.raises(SystemExit, match="78 tokens, too few for 4 windows of 20"):
        measure("--windows", "4")

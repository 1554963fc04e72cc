"""`--speculative-config`."""

import json

import pytest

from support.checkpoints import write_checkpoint
from support.command_line import as_records, assert_one_error_line, write_jsonl
from support.drafts import write_head

COMMANDS = {"generate": ["--prompt", "Hi"], "bench": [], "serve": ["--port", 0]}
SMALL = "--max-num-seqs", 1, "--max-model-len", 32, "--implementation", "cpu"


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


def own_draft(model):
    """Every draft holds. The prompt's step gives one token, and each later step gives two."""
    config = {"model": str(model), "num_speculative_tokens": 1, "adaptive": False}
    return "--speculative-config", json.dumps(config)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("{'method': 'ngram'}", "--speculative-config: must be a JSON object such as"),
        ('"ngram"', "must be a JSON object"),
        ('{"method": "medusa"}', "`method` must be one of ngram, "),
    ],
)
def test_a_bad_config_is_refused_before_any_loading(cli, command, value, text):
    outcome = cli(command, *COMMANDS[command], "--model", "./nowhere", "--speculative-config", value)
    assert_one_error_line(*outcome, text)
    assert outcome[0] == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_a_pickled_drafts_error_has_the_whole_command(cli, model, tmp_path, command):
    if command == "serve":
        pytest.importorskip("uvloop")
    head = write_head(tmp_path / "head", model, "eagle")
    (head / "model.safetensors").rename(head / "pytorch_model.bin")
    code, _, err = cli(command, *COMMANDS[command], "--model", model, *own_draft(head))
    assert (code, err.endswith(f"'model.safetensors')\" {head}\n")) == (1, True), err


def test_a_job_goes_on_with_or_without_speculation(cli, model, tmp_path):
    prompts, output = [{"token_ids": [5, 6, 7]}] * 3, tmp_path / "answers.jsonl"
    common = "--model", model, "--max-new-tokens", 9, "--ignore-eos", "--output", output, *SMALL
    for count, flags in enumerate([(), own_draft(model), ()], start=1):
        path = write_jsonl(tmp_path / "prompts.jsonl", prompts[:count])
        code, _, err = cli("generate", "--prompts-file", path, *common, *flags)
        assert code == 0, err
        assert ("Accepted 4 of 4 draft tokens (100%)\n" in err, "draft tokens" in err) == (bool(flags),) * 2
    plain, *later = ({**record, "index": 0, "logprobs": 0} for record in as_records(output.read_text()))
    assert later == [plain, plain]


def test_bench_reports_acceptance(cli, model):
    flags = "bench", "--model", model, "--input-len", 3, "--output-len", 9, *SMALL, *own_draft(model)
    report = json.loads(cli(*flags, "--json")[1])
    assert (report["draft_tokens"], report["accepted_tokens"]) == (16, 16)  # Four calls decode.
    assert cli(*flags, "--output-len", 1)[1].endswith("\nNo tokens were drafted\n")

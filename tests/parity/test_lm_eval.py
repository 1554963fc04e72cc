"""lm-eval scores SmolLM2 the same through our server as through its own `hf` back end.

It needs the extra `evals`, and fails without it. The two tasks are made up, and model-labelled.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml
from measures import FLOAT32_TOLERANCE
from models import SMOLLM

from support.servers import command

pytestmark = [pytest.mark.large, pytest.mark.providers("cpu")]

# The right ending is first. Some are too hard for so small a model, so that a score can err either way.
ENDINGS = [
    ("The capital of France is", "Paris", "Rome", "a kind of cheese"),
    ("Bees make", "honey", "milk", "paper money"),
    ("The days of the week are Monday, Tuesday,", "Wednesday, Thursday", "Friday, Sunday", "March, April"),
    ("Seventeen times nineteen is", "323", "300", "17"),
    ("The largest town in Troms is", "Tromsø", "Oslo", "Bergen"),
    ("In Japanese, Tokyo is written", "東京", "京都", "大阪"),
    ("Water is made of hydrogen and", "oxygen", "iron", "a little salt"),
    ("Spelled backwards, the word 'stone' is", "enots", "stone", "notes"),
    ("def add(a, b):\n    return", "a + b", "a - b", "None"),
    ("Ann is taller than Bo, and Bo is taller than Cy. The shortest of them is", "Cy", "Ann", "Bo"),
]
QUESTIONS = [
    ("What is the capital of France?", "Paris"),
    ("What is the capital of Japan?", "Tokyo"),
    ("What is the capital of Burkina Faso?", "Ouagadougou"),
    ("What colour is grass?", "Green"),
    ("What is 17 times 19?", "323"),
    ("Which planet is closest to the Sun?", "Mercury"),
    ("How do you write 'thank you' in Russian?", "спасибо"),
    ("Why does ice float, and what does that mean for the fish in a lake?", "It is less dense than water"),
]
EXAMPLES = "Q: What is the capital of Italy?\nA: Rome\n\nQ: What colour is snow?\nA: White\n\n"
TASKS = {
    "endings": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "questions": {
        "output_type": "generate_until",
        "description": EXAMPLES,
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
}
DOCUMENTS = {
    "endings": [{"text": text, "endings": endings} for text, *endings in ENDINGS],
    "questions": [{"question": question, "answer": answer} for question, answer in QUESTIONS],
}
SCORES = [("endings", "acc"), ("endings", "acc_norm"), ("questions", "exact_match")]


def write_tasks(folder):
    for name, task in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, DOCUMENTS[name])))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        (folder / f"{name}.yaml").write_text(
            yaml.dump({"task": name, "test_split": "test", **source, **task})
        )


def evaluate(folder, back_end, arguments):
    """The scores, and the model's response to each request of each task."""
    out = folder / back_end
    flags = {
        "--model": back_end,
        "--model_args": arguments,
        "--tasks": ",".join(str(folder / f"{name}.yaml") for name in TASKS),
        "--batch_size": "4",
        "--device": "cpu",
        "--output_path": str(out),
    }
    subprocess.run(
        [sys.executable, "-m", "lm_eval", "run", "--log_samples", *map("=".join, flags.items())],
        env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_DATASETS_OFFLINE": "1"},
        cwd=folder,
        check=True,
    )
    results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
    responses = {}
    for name in TASKS:
        with next(out.rglob(f"samples_{name}_*.jsonl")).open() as lines:
            responses[name] = [each for line in lines for each in json.loads(line)["filtered_resps"]]
    return {metric: results[name][f"{metric},none"] for name, metric in SCORES}, responses


def test_local_completions_scores_as_the_hf_back_end_does(implementation, tmp_path):
    write_tasks(tmp_path)
    model = "--model", SMOLLM, "--dtype", "float32", "--implementation", implementation
    few_shapes = "--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--max-model-len", 128
    with command(*model, *few_shapes) as (process, server):
        assert any(line.startswith("Serving") for line in process.stderr)
        arguments = f"model={SMOLLM},base_url={server.url}/v1/completions,num_concurrent=2,max_retries=1"
        our_scores, ours = evaluate(tmp_path, "local-completions", arguments)
        metrics = server.metrics()
    their_scores, theirs = evaluate(tmp_path, "hf", f"pretrained={SMOLLM},dtype=float32")

    (our_sums, our_flags), (their_sums, their_flags) = (
        zip(*each["endings"], strict=True) for each in (ours, theirs)
    )
    error = abs(np.array(our_sums, float) - np.array(their_sums, float)).max()
    print(f"ours {our_scores}\nhf's {their_scores}\n{ours['questions']}")
    print(
        f"{len(our_sums)} log-likelihoods differ by up to {error:.1e}; {our_flags.count('True')} are greedy"
    )
    assert our_scores == their_scores
    assert all(0 < score < 1 for score in our_scores.values())
    assert error <= FLOAT32_TOLERANCE
    assert our_flags == their_flags
    assert set(our_flags) == {"True", "False"}
    assert ours["questions"] == theirs["questions"]
    # The prompts came in batches, and answers ended in both ways.
    assert metrics['http_responses_total{status="200"}'] < len(our_sums) / 2
    assert metrics['finished_requests_total{reason="stop"}'] < len(QUESTIONS)

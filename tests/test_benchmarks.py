"""The whole-model benchmark on stand-ins for vLLM and nvidia-smi, the server's, and the profile's sums."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# It logs each call, and its process dies in the first call on Gemma.
VLLM = """
import json, os, pathlib
from types import SimpleNamespace as SamplingParams, SimpleNamespace as Result

__version__ = "0.0"

def log(*entry):
    with open(os.environ["CALLS"], "a") as file:
        file.write(json.dumps(entry) + "\\n")

class LLM:
    def __init__(self, folder, **options):
        self.layers = json.loads(pathlib.Path(folder, "config.json").read_text())["num_hidden_layers"]
        self.llm_engine = Result(engine_core=Result(shutdown=lambda: log(self.layers, "shutdown")))
        print("{ a line of the log")
        log(self.layers, "start")

    def generate(self, prompts, params, use_tqdm):
        if self.layers == 34:
            os._exit(7)
        log(self.layers, len(prompts), params.max_tokens, params.temperature)
        return [Result(outputs=[Result(token_ids=[0] * params.max_tokens)]) for _ in prompts]
"""


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def engines(folder, *arguments):
    (folder / "vllm.py").write_text(VLLM)
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho 'Card, 81000'\n")
    (folder / "nvidia-smi").chmod(0o755)
    paths = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": f"{folder}:{BENCHMARKS}"}
    command = [sys.executable, BENCHMARKS / "engines.py", *arguments]
    environment = os.environ | paths | {"CALLS": "calls"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def test_models_that_fit_start_together_and_one_that_dies_loses_no_other_figure(tmp_path):
    work = "--models", "8B", "1B", "gemma-4B", "--work", "job", "one prompt"
    run = engines(tmp_path, "--engines", "vllm", *work, "--save", "run.json")

    def timing(layers):
        return [*[[layers, 400, 256, 0.7]] * 2, *[[layers, 1, 1, 0.0]] * 3, [layers, "shutdown"]]

    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert calls[:7] == [[32, "start"], *timing(32)]  # The 8B leaves no room on this card.
    assert sorted(calls[7:9]) == [[16, "start"], [34, "start"]]
    assert calls[9:] == timing(16)
    assert run.returncode == 1
    assert run.stdout.endswith("FAILED gemma-4B the rest, vllm: exit status 7\n")
    records = json.loads((tmp_path / "run.json").read_text())["records"]
    assert [(r["model"], r["work"]) for r in records if "tokens_per_s" in r] == [
        (model, work) for model in ("8B", "1B") for work in ("first job", "job", "one prompt")
    ]


def test_saved_runs_of_one_card_merge_into_one_table(tmp_path):
    def save(name, card, who, first, second):
        records = [
            {"model": "8B", "work": work, "who": who, "seconds": seconds, "tokens_per_s": 12000 / seconds}
            for work, seconds in (("first job", first), ("job", second))
        ]
        (tmp_path / name).write_text(json.dumps({"card": card, "records": records}))
        return name

    files = save("a", "Card", "ours", 9, 8), save("b", "Card", "vllm", 15, 6), save("c", "Card", "ours", 5, 4)
    assert engines(tmp_path, "--merge", *files).stdout.splitlines()[-2:] == [
        "| 8B job | 3,000 tokens/s | 2,000 tokens/s | 1.50 |",
        "| 8B first job's time over the second's | 1.25 | 2.50 |  |",
    ]
    assert (
        "one card, got Card and Other"
        in engines(tmp_path, "--merge", "a", save("d", "Other", "vllm", 1, 1)).stderr
    )


def test_int4_is_compared_with_the_faster_of_vllm_s_kernels(tmp_path, module):
    engines(
        tmp_path, "--engines", "vllm", "--models", "8B-int4", "--work", "one prompt", "--save", "run.json"
    )
    results = module("engine_results").merged([tmp_path / "run.json"])
    assert [r["who"] for r in results.records if "tokens_per_s" in r] == ["vllm", "marlin"]
    for who, rate in ("ours", 12), ("vllm", 4), ("marlin", 6):
        results.records.append({"model": "8B-int4", "work": "one prompt", "who": who, "tokens_per_s": rate})
    assert results.ratio("8B-int4", "one prompt") == 2


def test_a_decode_step_is_the_time_that_more_tokens_add(module, monkeypatch):
    work, clock = module("engine_work"), []

    def generate(prompts, count):
        clock.append(sum(map(len, prompts)) + 0.25 * count)

    monkeypatch.setattr(work, "time", type("Clock", (), {"perf_counter": lambda: sum(clock)}))
    records = work.measure(generate, work.selected("8B", ["batch 64", "long context"]))
    assert [record["tokens_per_s"] for record in records] == [64 / 0.25, 16 / 0.25]


def test_the_server_is_compared_with_generate_and_a_part_that_fails_loses_no_other(tmp_path):
    for needed in ("fastapi", "httptools", "prometheus_client", "uvicorn", "uvloop"):
        pytest.importorskip(needed)
    (tmp_path / "vllm.py").write_text("raise SystemExit('No card')")
    command = [
        sys.executable,
        BENCHMARKS / "server.py",
        "--parts",
        "vllm",
        "ours",
        "generate",
        "--save=run.json",
    ]
    command += ["--model=tiny", "--workloads=short", "--clients=2", "--client-processes=2", "--new-tokens=8"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{BENCHMARKS}:{os.environ.get('PYTHONPATH', '')}"}
    environment["JAX_PLATFORMS"] = "cpu"
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert ("No card" in run.stderr, run.stderr.splitlines()[-1]) == (True, "FAILED: vllm")
    ours, generate = json.loads((tmp_path / "run.json").read_text())["records"]
    assert f"| {ours['tokens_per_s'] / generate['tokens_per_s']:.1%} |" in run.stdout
    assert [each["compiles"] for each in (ours["untimed_run"], *ours["runs"], *generate["runs"])] == [0] * 7
    assert [each["prefix_cache_hits"] for each in ours["runs"] + generate["runs"]] == [0] * 6


def test_a_streams_times_are_those_of_its_whole_events(module):
    clients, token = module("server_clients"), b'data: {"choices":[{}],"usage":null}\n\n'
    end = b'data: {"choices":[],"usage":{"completion_tokens":5}}\n\ndata: [DONE]\n\n'
    stream = clients.parse(1, [(2, token[:9]), (3, token[9:]), (4, token), (7, token), (11, end)])
    figures = clients.summary([stream], 5)
    names = "tokens_per_s", "first_token_p50_ms", "event_gap_p50_ms", "token_p50_ms"
    assert [figures[name] for name in names] == [0.5, 2000, 2000, 1000]
    with pytest.raises(ValueError, match=r"answers of 6 tokens, got \[5]"):
        clients.summary([stream], 6)


@pytest.mark.parametrize(
    ("name", "kind", "short"),
    [
        (
            "gemm::many_rows::ManyRowsKernel<__nv_bfloat16, 128>(gemm::P<1>)",
            "gemm",
            "ManyRowsKernel<bfloat16, 128>",
        ),
        ("attention::DecodeMergeKernel<64>(P)", "decode attention", "DecodeMergeKernel<64>"),
        ("attention::hopper::MergeKernel<half>(P)", "prefill attention", "MergeKernel<half>"),
        ("(anonymous namespace)::DrawKernel<float>(P)", "sampling", "DrawKernel<float>"),
        (
            "ForEachKernel<infiniops::cuda::gemm::F(int)::L, 0>(P)",
            "elementwise",
            "ForEachKernel<F(int)::L, 0>",
        ),
    ],
)
def test_our_kernels_are_told_apart_by_name(module, name, kind, short):
    assert module("kernel_times").part_of(f"void infiniops::cuda::{name}") == (kind, short)


def test_overlapping_kernels_are_counted_once_and_the_parts_add_up_to_the_call(module):
    split = module("kernel_times").Split()
    events = [(50, 30, "fusion_2"), (40, 10, "nvjet_tst"), (60, 55, "fusion_1"), (100, 90, "MemcpyD2H")]
    split.add(events, call_us=100, weight=1)
    assert split.table(kernels=False)[2:] == [
        "| idle | all | 2 | 45 | 45.0% |",
        "|  | gaps over 20 µs | 1 | 30 | 30.0% |",
        "|  | before the first kernel and after the last | 0 | 10 | 10.0% |",
        "|  | gaps up to 20 µs | 1 | 5 | 5.0% |",
        "| XLA's dot | all | 1 | 30 | 30.0% |",
        "| XLA's own | all | 2 | 15 | 15.0% |",
        "| other | all | 1 | 10 | 10.0% |",
        "| Total | | | 100 | |",
    ]

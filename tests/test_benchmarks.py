"""The whole-model benchmark on stand-ins for vLLM and nvidia-smi, the server's, and the profile's sums."""

import importlib
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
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


# Each of its two layers sends token `t` to the experts from `8 * (t % 16)` on. Each answer counts up from 0.
VLLM_WITH_EXPERTS = """
import pkgutil
from types import SimpleNamespace as SamplingParams, SimpleNamespace as Result
import numpy as np

__version__ = "0.0"

class Tensor(np.ndarray):
    clone = cpu = numpy = np.ndarray.copy

class Router:
    capture = None
    def set_capture_fn(self, capture):
        self.capture = capture

class LLM:
    def __init__(self, folder, worker_extension_cls, **options):
        self.llm_engine = Result(engine_core=Result(shutdown=lambda: None))
        self.routers, self.worker = [Router(), Router()], pkgutil.resolve_name(worker_extension_cls)()
        modules = [Result(), *(Result(router=router) for router in self.routers)]
        self.worker.get_model = lambda: Result(modules=lambda: modules)

    def collective_rpc(self, name, args=()):
        return [getattr(self.worker, name)(*args)]

    def generate(self, prompts, params, use_tqdm):
        tokens = np.concatenate([prompt["prompt_token_ids"] for prompt in prompts])
        for step in np.split(tokens, range(4096, len(tokens), 4096)):
            for router in self.routers:
                if router.capture and len(step) > 512:
                    router.capture((8 * (step[:, None] % 16) + np.arange(8)).view(Tensor))
        return [Result(outputs=[Result(token_ids=list(range(params.max_tokens)))]) for _ in prompts]
"""


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def engines(folder, *arguments, vllm=VLLM):
    (folder / "vllm.py").write_text(vllm)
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


def test_the_three_forms_of_the_model_with_experts_share_an_h200(module):
    peers = [("vllm", f"30B-A3B{form}") for form in ("", "-fp8", "-int4")]
    assert module("engines").fitting_together(peers, free_gib=139) == [peers]


def test_rows_that_collapse_onto_the_same_experts_are_reported(tmp_path):
    flags = "--engines=vllm", "--peers=vllm", "--models=30B-A3B-int4", "--work", "batch 16", "one prompt"
    lines = engines(tmp_path, *flags, vllm=VLLM_WITH_EXPERTS).stdout.splitlines()
    assert [line for line in lines if line.startswith("|")][-2:] == [
        "| 30B-A3B-int4 batch 16 | 82.4 |  | 8.0 |  |  |",
        "| 30B-A3B-int4 one prompt | 128.0 |  | 128.0 |  |  |",
    ]
    assert not any("marlin" in line for line in lines)


def test_distinct_experts_are_counted_in_each_layer_and_timed_step(module):
    (work,) = module("engine_work").selected("30B-A3B", ["batch 16"])
    experts = module("engine_experts")
    routes = np.random.default_rng(0).random((3, 16, 159, 128)).argsort()[..., :8]
    routes[:, :, :31] = np.arange(8)  # The prompt and the baseline's steps.
    expected = np.mean([len(set(layer[:, step].flat)) for layer in routes for step in range(31, 159)])
    assert experts.distinct_experts(routes, work) == pytest.approx(expected)
    assert experts.random_routing("30B-A3B", work) == pytest.approx(expected, rel=0.01)


@pytest.mark.providers("cpu")
@pytest.mark.usefixtures("implementation")
def test_our_routes_are_those_of_each_sequence_alone(module, tmp_path):
    from infiniops_jax.llama import LLM

    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "moe_intermediate_size": 32, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "head_dim": 32}
    (tmp_path / "config.json").write_text(json.dumps(module("engine_work").MODELS["30B-A3B"].config | sizes))
    llm = LLM(tmp_path, load_format="dummy", dtype="float32")
    layers = [layer._replace(attention_norm=np.ones(64, np.float32)) for layer in llm.weights.layers]
    llm.update_weights(llm.weights._replace(layers=layers))  # So that the context matters.
    routes = module("routes_ours").routes(llm, np.array([[1, 2, 3], [4, 2, 3], [1, 2, 3]]))
    assert routes.shape == (2, 3, 3, 8)
    assert (routes[:, 0] == routes[:, 2]).all()
    assert (routes[:, 0, 1:] != routes[:, 1, 1:]).any()


@pytest.mark.parametrize(("form", "weight_bytes"), [("", 2), ("-fp8", 1), ("-int4", 0.515625)])
def test_the_memory_limit_is_for_the_experts_that_each_engine_read(module, form, weight_bytes):
    # Qwen3-30B-A3B's weights: a layer's attention, one expert, a layer's router, and the head.
    attention, expert, router, head = 18_874_368, 4_718_592, 262_144, 311_164_928
    cache = 16 * 96 * 2 * 4 * 128

    def step_bytes(experts):
        return 48 * (weight_bytes * (attention + experts * expert) + 2 * (router + cache)) + 2 * head

    model, results = f"30B-A3B{form}", module("engine_results").Results("Card")
    (work,) = module("engine_work").selected(model, ["batch 16"])
    assert module("engine_experts").step_bytes(model, work, 80) == step_bytes(80)
    results.records.append({"model": model, "work": "memory", "who": "ours", "bytes_per_s": 4e12})
    for who, experts, share in ("ours", 80, 0.9), ("vllm", 40, 0.5):
        label, seconds = {"model": model, "work": "batch 16", "who": who}, step_bytes(experts) / 4e12 / share
        results.records += [label | {"seconds": seconds, "tokens_per_s": 1}, label | {"experts": experts}]
    assert results.table()[-1] == f"| {model} batch 16 | 82.4 | 80.0 | 40.0 | 90% | 50% |"


def test_grouped_products_have_all_their_rows_in_even_or_skewed_groups(module):
    for case in module("expert_work").GROUPED:
        assert (len(case.sizes), case.sizes.sum()) == (case.groups, case.rows)
        mean = case.rows / case.groups
        assert case.sizes.max() == mean if case.spread == "even" else case.sizes.max() > 2 * mean


def test_grouped_mm_is_compared_with_the_fastest_peer_and_a_wrong_row_is_caught(module):
    torch, benchmark = pytest.importorskip("torch"), module("grouped_mm")
    case = benchmark.GROUPED[0]
    times = {"ours": 4, "ours, trans_b": 2, "torch": 6, "torch, transposed": 5, "ragged_dot": 9}
    records = [{"work": case.name, "who": who, "seconds": time} for who, time in times.items()]
    assert "| 1.50 | 1.25 | 2.50 |" in benchmark.table([case], records)[-1]

    a, b, sizes = torch.ones(3, 2), torch.arange(1.0, 4)[:, None, None].expand(3, 2, 1), np.array([1, 0, 2])
    benchmark.require_product(torch.tensor([[2.0], [6], [6]]), a, b, sizes)
    for wrong in 4, np.nan:
        with pytest.raises(ValueError, match="Wrong result"):
            benchmark.require_product(torch.tensor([[2.0], [wrong], [6]]), a, b, sizes)


def test_the_backward_pass_counts_five_products_and_packed_rows_have_the_same_tokens(module):
    parts = module("backward_work").PARTS
    product = 2 * 8192**2 * 32 * 128
    assert parts["backward"].rows["1x8k"]["ours"].case.flops == 5 * product / 2
    assert parts["both"].rows["1x8k"]["ours"].case.flops == 7 * product / 2
    assert parts["shapes"].rows["1x8k not causal"]["ours"].case.flops == 5 * product
    for row in parts["packed"].rows.values():
        mixed, equal = (np.array(row[column].case.lengths) for column in ("mixed", "equal"))
        assert (len(mixed), mixed.max() > 10 * mixed.min()) == (len(equal), True)
        assert set(equal) == {round(mixed.mean())}
        assert row["mixed"].case.flops == 5 * (mixed**2).sum() * 32 * 128


def test_the_backward_pass_is_compared_with_the_faster_cudnn(module):
    benchmark = module("attention_backward")
    times = {"ours": 2e-3, "deterministic": 2.5e-3, "torch-cudnn": 4e-3, "jax-cudnn": 3e-3}
    records = [{"work": "1x2k", "column": who, "seconds": time, "flops": 6e11} for who, time in times.items()]
    row = "| 1x2k | 300 (2,000 µs) | 240 (2,500 µs) | 150 (4,000 µs) | 200 (3,000 µs) | 1.50 | 0.80 |"
    assert row in benchmark.table(benchmark.PARTS["backward"], records)


@pytest.mark.parametrize("kernel", ["infiniops_cuda_flash_attn_varlen_func", "__cudnn$fmhaSoftmax"])
def test_a_backward_pass_that_runs_a_forward_kernel_is_refused(module, kernel):
    require = module("backward_jax").require_backward_alone
    backward = 'custom_call_target="infiniops_cuda_flash_attn_backward"'
    require("ours", backward)
    for text in f'{backward} custom_call_target="{kernel}"', "":
        with pytest.raises(ValueError, match="backward kernel alone"):
            require("ours", text)


@pytest.mark.providers("cpu")
@pytest.mark.usefixtures("implementation")
def test_the_backward_benchmark_checks_gradients_and_outlives_its_peers(module, monkeypatch, capsys):
    """On CPU, PyTorch has a FlashAttention and no CUDA graphs, and neither library has cuDNN."""
    torch, benchmark, work = (
        pytest.importorskip("torch"),
        module("attention_backward"),
        module("backward_work"),
    )
    case = work.Case((24, 24), module("workloads").HeadShape(4, 2, 16))
    packed = case._replace(lengths=(5, 43), is_packed=True)
    rows = {
        "backward": {who: work.Entry(who, case) for who in work.CONTENDERS},
        "packed": dict.fromkeys(("mixed", "equal"), work.Entry("ours", packed)),
        "both": {"ours": work.Entry("ours", case._replace(has_forward=True))},
    }
    parts = {name: work.PARTS[name]._replace(rows={"tiny": row}) for name, row in rows.items()}
    monkeypatch.setattr(benchmark, "PARTS", parts)
    monkeypatch.setattr(benchmark, "first_card", lambda: ("Card", 80))
    monkeypatch.setattr(benchmark, "_ROUNDS", 1)
    monkeypatch.setattr(work.Case, "layers", 2)
    monkeypatch.setattr(module("jax_timing"), "_DRAW_SIZES", [2**12])
    monkeypatch.setattr(module("backward_torch"), "captured", lambda step: step)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(sys, "argv", ["attention_backward.py"])

    assert benchmark.main() == 0
    report = capsys.readouterr().out.partition("\nCard: ")[2]
    assert re.findall(r"FAILED (.*?):", report) == ["backward tiny, torch-cudnn", "backward tiny, jax-cudnn"]
    assert "| Workload | ours | deterministic | torch-fa2 | Ours to FlashAttention-2 |" in report
    assert report.count("| tiny | ") == 3
    assert "In 2 entries, our gradients were within 0.00" in report

    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", partial(attend, scale=0.27))
    sys.argv += ["--parts", "backward", "--contenders", "ours", "torch-fa2"]
    assert benchmark.main() == 1
    assert "FAILED backward tiny, ours: ValueError: Wrong dq" in capsys.readouterr().out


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
        ("grouped::hopper::GroupedKernel<half>(P)", "experts' products", "GroupedKernel<half>"),
        ("experts::SortKernel(grouped::P)", "routing and combining", "SortKernel"),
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

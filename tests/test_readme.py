"""The README's figures are those of docs/performance.md, and its operators those of the package."""

import re
from pathlib import Path

import infiniops_jax as ops

ROOT = Path(__file__).parents[1]
# The workloads that each row of the README's table of speeds stands for.
WORKLOADS = {
    "8B job of 400 requests": "8B job",
    "8B decode, batch 1": "8B batch 1",
    "8B decode, batch 16 to 256, short context": r"8B batch \d\d+",
    "1B decode, batch 1": "1B batch 1",
    "8B prefill of 2,048 tokens": "8B one prompt",
    "8B decode with penalties and log-probabilities, batch 64": "A step with options",
    "8B scoring of 2,048 tokens": "Scoring the prompt",
    "8B step that drafts 3 tokens with EAGLE-3 and verifies them, batch 1": "A step with EAGLE-3, batch 1",
    "8B int4 decode, batch 1": "8B-int4 batch 1",
    "8B fp8 decode, batch 1": "8B-fp8 batch 1",
    "8B fp8 job of 400 requests": "8B-fp8 job",
    "70B int4 decode, batch 1": "70B-int4 batch 1",
    "30B-A3B experts, decode, batch 1": "30B-A3B batch 1",
    "30B-A3B experts, decode, batch 16 and 64": r"30B-A3B batch \d\d",
    "Gemma 4B decode, batch 1": "gemma-4B batch 1",
    "Causal prefill attention": "prefill .*",
    "Attention's backward pass, causal, 1,024 to 32,768 tokens": r"backward \dx\d+k",
    "Paged decode attention, equal lengths": r"decode \d.*",
    "Paged decode attention, one long sequence among short ones": "decode ragged",
    "Attention for a prefill chunk and 63 decoding sequences": "mixed step",
    "SmolLM2 decode, batch 1, short context": "Decode",
    "SmolLM2 prefill of 512 tokens": "Prefill",
    "SmolLM2 decode, batch 16": "Batched decode",
}
SECTIONS = (
    "Models",
    "Quantised models",
    "Expert models",
    "Sampling options and scoring",
    "Speculative decoding",
    "Attention",
    "Attention's backward pass",
    "Against llama.cpp",
)


def first_table(page, heading):
    """Its rows, each as a dict by column."""
    section = (ROOT / page).read_text().partition(f"# {heading}\n")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def numbers(cell):
    return [float(text.replace(",", "")) for text in re.findall(r"\d[\d,.]*", cell)]


def test_each_range_of_speeds_spans_its_workloads():
    measured = {
        row.get("Workload") or row["Scenario"]: row
        for heading in SECTIONS
        for row in first_table("docs/performance.md", heading)
    }
    for claim in first_table("README.md", "Speed"):
        rows = [row for name, row in measured.items() if re.fullmatch(WORKLOADS[claim["Workload"]], name)]
        rates = [numbers(row["Ours"])[0] for row in rows]
        ratios = sorted(float(cell) for row in rows for name, cell in row.items() if name.startswith("Ratio"))
        assert numbers(claim["Ours"]) == sorted({min(rates), max(rates)}), claim
        assert numbers(claim["Ratio to the fastest peer"]) == sorted({*ratios[:1], *ratios[-1:]}), claim


def test_every_operator_is_listed():
    cells = " ".join(row["Operators"] for row in first_table("README.md", "Call the operators"))
    assert set(re.findall(r"`(\w+)`", cells)) == set(ops.__all__) - {"fuse", "FallbackWarning"}

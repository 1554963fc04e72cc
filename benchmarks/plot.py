"""Draw attention from a saved run of gpu.py, or the models from one of engines.py. Needs matplotlib."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from engine_results import Results, merged
from engine_work import MODELS
from gpu import Record, limits
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from workloads import MAIN_DECODES, MAIN_PREFILLS, WORKLOADS, Workload

# For each library, what the names of its contenders hold, and its colour.
_LIBRARIES = {
    "infiniops_jax": ("ours", "#0b5cad"),
    "FlashInfer": ("flashinfer", "#e9a23b"),
    "cuDNN": ("cudnn", "#6dbb9a"),
    "flash-attn": ("flash-attn", "#cf8fb5"),
    "Pallas": ("pallas", "#b3b3b3"),
}
_STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "infiniops_jax",  # The ids are random without it.
}


def _best_rate(work: Workload, library: str, records: Sequence[Record]) -> float:
    """That of the library's fastest kernel, or 0 if it has none."""
    own = [r for r in records if r["work"] == work.name and _LIBRARIES[library][0] in r["who"]]
    return max((work.size / r["seconds"] for r in own if "seconds" in r), default=0)


def _panel(
    axes: Axes, title: str, works: Sequence[Workload], records: Sequence[Record], limit: float
) -> None:
    rates = {library: [_best_rate(work, library, records) for work in works] for library in _LIBRARIES}
    _bars(axes, [work.name.removeprefix(f"{work.kind} ") for work in works], rates, limit)
    axes.set_title(f"{title}, {works[0].unit}", fontsize=10)


def _bars(axes: Axes, names: Sequence[str], rates: dict[str, list[float]], limit: float) -> None:
    shown = [library for library in rates if any(rates[library])]
    for index, library in enumerate(shown):
        width = 0.8 / len(shown)
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(names))]
        axes.bar(places, rates[library], width, color=_LIBRARIES[library][1], label=library)
    axes.axhline(limit, color="#444444", linestyle="--", linewidth=1)
    axes.text(-0.45, 1.015 * limit, f"roofline: {limit:,.0f}", color="#444444", va="bottom")
    axes.set_xticks(range(len(names)), names)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1.1 * limit), axisbelow=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    _plain_frame(axes)


def _plain_frame(axes: Axes) -> None:
    axes.grid(axis="y", color="#e6e6e6")
    axes.tick_params(length=0)
    axes.spines[["left", "right", "top"]].set_visible(False)


def draw_attention(card: str, records: Sequence[Record]) -> Figure:
    figure = Figure(figsize=(9, 3.3), layout="constrained", facecolor="white")
    left, right = figure.subplots(1, 2, width_ratios=[len(MAIN_DECODES), len(MAIN_PREFILLS)])
    bandwidth, peak = limits(WORKLOADS, records)
    _panel(left, "Paged decode", MAIN_DECODES, records, bandwidth / 1e9)
    _panel(right, "Causal prefill", MAIN_PREFILLS, records, peak / 1e12)
    left.set_xlabel("batch x keys")
    right.set_xlabel("batch x length")
    bars = {bar.get_label(): bar for axes in (left, right) for bar in axes.containers}
    figure.legend(handles=list(bars.values()), loc="outside lower center", ncols=len(bars), frameon=False)
    figure.suptitle(f"Attention in bfloat16 on the {card}, with each library's fastest kernel", fontsize=11)
    return figure


def _ratios(results: Results) -> dict[str, dict[str, float]]:
    """Ours over vLLM's speed, by model and work, wherever both have been timed."""
    ratios = {
        name: {work.name: ratio for work in model.works if (ratio := results.ratio(name, work.name))}
        for name, model in MODELS.items()
    }
    return {name: own for name, own in ratios.items() if own}


def draw_models(card: str, ratios: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(9, 3.3), layout="constrained", facecolor="white")
    widths = [len(own) for own in ratios.values()]
    (panels,) = figure.subplots(1, len(ratios), width_ratios=widths, sharey=True, squeeze=False)
    for axes, (model, own) in zip(panels, ratios.items(), strict=True):
        names = [name.replace(" ", "\n") for name in own]
        bars = axes.bar(names, list(own.values()), 0.7, color=_LIBRARIES["infiniops_jax"][1])
        axes.bar_label(bars, fmt="{:.2f}", padding=2)
        peer = axes.axhline(1, color="#e9a23b", linestyle="--", linewidth=1.5)
        axes.set(xlim=(-0.5, len(own) - 0.5), axisbelow=True)
        axes.margins(y=0.1)
        axes.tick_params(axis="x", labelsize=8)
        axes.set_title(model, fontsize=10)
        _plain_frame(axes)
    figure.legend([bars, peer], ["infiniops_jax", "vLLM"], loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Models on the {card}: tokens/s as a ratio to vLLM's", fontsize=11)
    return figure


def _attention_figure(file: Path) -> Figure:
    saved, works = json.loads(file.read_text()), [*MAIN_DECODES, *MAIN_PREFILLS]
    if missing := [work.name for work in works if not _best_rate(work, "infiniops_jax", saved["records"])]:
        raise SystemExit(f"{file} has no time of ours for {', '.join(missing)}.")
    return draw_attention(saved["card"], saved["records"])


def _models_figure(file: Path) -> Figure:
    results = merged([file])
    if not (ratios := _ratios(results)):
        raise SystemExit(f"{file} has no work that both engines ran. Join runs with `engines.py --merge`.")
    return draw_models(results.card, ratios)


_PLOTS = {"attention": _attention_figure, "models": _models_figure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", choices=list(_PLOTS), default="attention")
    parser.add_argument("file", type=Path, help="from the --save of gpu.py, or for the models of engines.py")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    flags = parser.parse_args()
    with matplotlib.rc_context(_STYLE):
        _PLOTS[flags.plot](flags.file).savefig(flags.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

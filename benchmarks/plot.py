"""Draw attention or the models from a file that `gpu.py --save` wrote. Needs matplotlib."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from gpu import Record, limits
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from workloads import MAIN_DECODES, MAIN_PREFILLS, MODELS, WORKLOADS, Workload

# For each library, what the names of its contenders hold, and its colour.
_LIBRARIES = {
    "infiniops_jax": ("ours", "#0b5cad"),
    "FlashInfer": ("flashinfer", "#e9a23b"),
    "cuDNN": ("cudnn", "#6dbb9a"),
    "flash-attn": ("flash-attn", "#cf8fb5"),
    "Pallas": ("pallas", "#b3b3b3"),
    "Plain JAX": ("jax-plain", "#8c7bbd"),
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


def draw_models(card: str, records: Sequence[Record]) -> Figure:
    figure = Figure(figsize=(9, 3.3), layout="constrained", facecolor="white")
    bandwidth, peak = limits(WORKLOADS, records)

    def percent(work: Workload, library: str) -> float:
        return 100 * _best_rate(work, library, records) / work.size * work.least_seconds(bandwidth, peak)

    axes = figure.subplots()
    _bars(
        axes,
        ["\n".join(work.name.rsplit(" ", 1)) for work in MODELS],
        {library: [percent(work, library) for work in MODELS] for library in _LIBRARIES},
        100,
    )
    figure.legend(loc="outside lower center", ncols=len(axes.containers), frameon=False)
    figure.suptitle(f"Models in bfloat16 on the {card}, in percent of its roofline", fontsize=11)
    return figure


_PLOTS = {"attention": (draw_attention, [*MAIN_DECODES, *MAIN_PREFILLS]), "models": (draw_models, MODELS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", choices=list(_PLOTS), default="attention")
    parser.add_argument("file", type=Path, help="from `gpu.py --save FILE`")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    flags = parser.parse_args()
    saved, (draw, works) = json.loads(flags.file.read_text()), _PLOTS[flags.plot]
    if missing := [work.name for work in works if not _best_rate(work, "infiniops_jax", saved["records"])]:
        parser.error(f"{flags.file} has no time of ours for {', '.join(missing)}")
    with matplotlib.rc_context(_STYLE):
        draw(saved["card"], saved["records"]).savefig(flags.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

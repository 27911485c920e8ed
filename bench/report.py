"""Write the tables of docs/benchmarks.md and the plot of speed against AUC. What --work holds is not measured again.

The first data set is the one that is timed and plotted.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import accuracy
import click
import features
import timing
from latency import ENCODER, FILES

from czsl_rt.cli import main
from czsl_rt.cli.options import PATH

DOCS = Path(__file__).parents[1] / "docs"
STOCK, SHIPPED, PLAIN = "stock open_clip", "CAILA as shipped", "plain ONNX export"


def latency_report(data: Path, work: Path) -> dict[str, Any]:
    if not (kept := work / "latency.json").exists():
        models = [
            part
            for variant in accuracy.VARIANTS
            for part in ("--model", accuracy.model_folder(work, data, "caila", variant))
        ]
        options = ["--peers", "--json", "--images", data / "images", "--batch-size=1", "--batch-size=32", "--rounds=5"]
        kept.write_text(
            timing.run_process([sys.executable, Path(__file__).with_name("latency.py"), *models, *options])[2]
        )
    report: dict[str, Any] = json.loads(kept.read_text())
    return report


def speed_table(report: dict[str, Any]) -> str:
    rows = {(row["name"], row["stage"], row["batch"]): row for row in report["rows"]}
    rates = {name: row["images_per_s"] for (name, stage, batch), row in rows.items() if (stage, batch) == (ENCODER, 32)}
    yardsticks = [
        next(rate for name, rate in rates.items() if name.startswith(start)) for start in (STOCK, PLAIN, SHIPPED)
    ]
    header = [
        "Encoder",
        "GFLOP",
        "Images/s",
        "× stock",
        "× plain export",
        "× as shipped",
        "From files, images/s",
        "Peak MB",
        "Batch 1, ms",
    ]
    body = []
    for name, rate in sorted(rates.items(), key=lambda entry: entry[1]):
        files, flop = rows.get((name, FILES, 32)), rows[name, ENCODER, 32]["gflop"]
        from_files = [f"{files['images_per_s']:.1f}", f"{files['peak_mb']:.0f}"] if files else ["", ""]
        ratios = [f"{rate / other:.2f}" for other in yardsticks]
        body.append(
            [
                name,
                f"{flop:.2f}" if flop else "",
                f"{rate:.1f}",
                *ratios,
                *from_files,
                f"{rows[name, ENCODER, 1]['p50_ms']:.0f}",
            ]
        )
    return accuracy.markdown(header, body)


def plot(report: dict[str, Any], results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rates = {
        row["name"]: row["images_per_s"] for row in report["rows"] if (row["stage"], row["batch"]) == (ENCODER, 32)
    }
    auc = {
        (row["method"], row["variant"]): 100 * row["closed"]["auc"]
        for row in results
        if row["data"] == results[0]["data"]
    }
    # The two CAILA baselines compute the exact model's vectors, so they stand at its AUC.
    points = [
        (STOCK, "stock CLIP, zero-shot", auc["zero-shot", "exact"], 8),
        (SHIPPED, "CAILA as shipped", auc["caila", "exact"], 8),
    ]
    points += [(PLAIN, "plain export", auc["caila", "exact"], -14)]
    points += [(f"czsl-rt caila {variant}", variant, auc["caila", variant], 8) for variant in accuracy.VARIANTS]
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="images a second (ViT-B-32, batch 32)", ylabel=f"closed-world AUC, {results[0]['data']}"
    )
    for start, text, height, offset in points:
        rate, colour = (
            next(rate for name, rate in rates.items() if name.startswith(start)),
            "C0" if "czsl-rt" in start else "grey",
        )
        axes.plot(rate, height, "o", color=colour)
        axes.annotate(text, (rate, height), (0, offset), textcoords="offset points", ha="center", color=colour)
    axes.margins(0.13, 0.2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.set_title("czsl-rt's CAILA (blue) and the alternatives (grey)", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "czsl-rt"}):
        figure.savefig(path, metadata={"Date": None})


@click.command(help=__doc__)
@click.argument("data", type=PATH, nargs=-1, required=True)
@features.large_lists_option
@features.photo_option
@click.option("--work", type=PATH, required=True)
@click.option("--skip", type=click.Choice(features.GROUPS), multiple=True, help="Leave these features out.")
def report(data: tuple[Path, ...], large_lists: Path, photo: Path | None, work: Path, skip: tuple[str, ...]) -> None:
    results = accuracy.measure_all(list(data), list(accuracy.METHODS), True, work)
    speeds = latency_report(data[0], work)
    blocks = dict(zip(("accuracy", "lossy"), accuracy.tables(results), strict=True))
    blocks |= {"machine": timing.describe(speeds["machine"]) + ".", "speed": speed_table(speeds)}
    groups = tuple(group for group in features.GROUPS if group not in skip)
    blocks["features"] = features.table(features.Features(data[0], large_lists, photo, work), groups)
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    page = re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{blocks[m[1]]}\n<!-- end -->", page, flags=re.S
    )
    (DOCS / "benchmarks.md").write_text(page, encoding="utf-8")
    plot(speeds, results, DOCS / "speed-against-auc.svg")


if __name__ == "__main__":
    main(command=report)

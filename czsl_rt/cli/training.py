"""`train` and `data`."""

import json
from pathlib import Path
from typing import Any

import click

from czsl_rt.cli import options
from czsl_rt.cli.options import PATH, POSITIVE

_PAIRS = click.option("--pairs", type=PATH, help="A list of the pairs that are possible, besides those in the data.")


@click.command()
@click.argument("method", type=options.choice("caila", "drpt", "csp"))
@click.option("--data", type=PATH, required=True, help="A benchmark folder, a CSV or TSV sheet, or a tree of folders.")
@click.option("--out", type=PATH, help="[default: <method>.pt]")
@click.option("--backbone", help="ViT-B-32, ViT-B-16, ViT-L-14, or a folder of open_clip weights.  [default: ViT-B-32]")
@click.option("--epochs", type=POSITIVE, help="[default: to suit the data]")
@click.option("--batch-size", type=POSITIVE, help="For each process.  [default: to suit the data]")
@click.option("--seed", type=click.IntRange(min=0), help="[default: 0]")
@click.option("--preset", help="The published settings for mit-states, ut-zappos or cgqa.")
@click.option("--config", type=PATH, help="A TOML file of settings.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any setting; may be repeated.")
@_PAIRS
@click.option(
    "--final", is_flag=True, help="Then fit on all the data, with the epochs and calibration that the split gave."
)
@click.option("--resume", is_flag=True, help="Go on from the last whole epoch.")
@click.option("--force", is_flag=True, help="Replace an existing checkpoint.")
@options.device
def train(
    method: str,
    data: Path,
    out: Path | None,
    preset: str | None,
    config: Path | None,
    assignments: tuple[str, ...],
    **rest: Any,
) -> None:
    """Train a model, and keep the epoch with the best validation AUC."""
    from czsl_rt.training import run
    from czsl_rt.training.settings import make_settings, parse_assignment

    flags = {key: value for key in ("backbone", "epochs", "batch_size", "seed") if (value := rest.pop(key)) is not None}
    settings = make_settings(method, preset, config, dict(map(parse_assignment, assignments)) | flags)
    run.train(method, data, out or Path(f"{method}.pt"), settings, **rest)


@click.command()
@click.argument("source", metavar="DATA", type=PATH)
@_PAIRS
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For data without splits.")
@options.as_json
def data(source: Path, pairs: Path | None, seed: int, as_json: bool) -> int:
    """Count a data set, and find what would spoil training on it."""
    from czsl_rt.data.audit import audit, counts, entanglement
    from czsl_rt.data.dataset import read_dataset

    dataset = read_dataset(source, pairs, seed)
    vocabulary, findings = dataset.vocabulary, audit(dataset, decode_all=True)
    sizes = {"attrs": len(vocabulary.attrs), "objs": len(vocabulary.objs), "pairs": len(vocabulary.listed)}
    splits, entangled = counts(dataset), entanglement(vocabulary)
    if as_json:
        problems = [finding._asdict() for finding in findings]
        click.echo(json.dumps(sizes | {"splits": splits, "entanglement": entangled, "findings": problems}))
    else:
        click.echo("{attrs:,} attributes, {objs:,} objects, {pairs:,} pairs".format(**sizes))
        click.echo(f"{'':6}" + "".join(f"{key.replace('_', ' '):>15}" for key in splits["train"]))
        for split, row in splits.items():
            click.echo(f"{split:6}" + "".join(f"{count:15,}" for count in row.values()))
        click.echo(
            "entanglement: rate {rate:.4f}; variance {attr_variance:.2f} (attributes), {obj_variance:.2f} (objects); "
            "as DRPT's Table 1 computes it {attr_variance_as_published:.2f}, {obj_variance_as_published:.2f}".format(
                **entangled
            )
        )
        for finding in findings:
            click.echo(f"{'error' if finding.fatal else 'warning'}: {finding.what} ({len(finding.cases):,})")
            click.echo(
                "\n".join(f"  {case}" for case in finding.cases[:20])
                + "\n  ... --json lists all" * (len(finding.cases) > 20)
            )
    return int(any(finding.fatal for finding in findings))

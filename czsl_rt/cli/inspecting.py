"""`evaluate`, `verify` and `info`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from czsl_rt.cli import options
from czsl_rt.cli.options import PATH, POSITIVE
from czsl_rt.errors import CzslError

log = logging.getLogger(__name__)

_FIGURES = {
    "auc": "AUC (as the papers sample it)",
    "exact_auc": "AUC (exact)",
    "best_hm": "best harmonic mean",
    "best_seen": "best seen accuracy",
    "best_unseen": "best unseen accuracy",
    "attr_acc": "attribute accuracy at bias 0",
    "obj_acc": "object accuracy at bias 0",
    "deployed_pair_acc": "accuracy at the model's bias",
    "deployed_hm": "harmonic mean at the model's bias",
    "calibration_error": "expected calibration error",
}


def print_figures(figures: dict[str, Any]) -> None:
    where = (
        f"{figures['split']}, {figures['world']} world, {figures['candidates']:,} pairs, " if "split" in figures else ""
    )
    click.echo(f"{where}{figures['images']:,} images ({figures['unseen_images']:,} unseen), top-{figures['top_k']}")
    for key, label in _FIGURES.items():
        if figures.get(key) is not None:
            click.echo(f"  {label:34}{figures[key]:.4f}")
    if figures["auc"] is None:
        click.echo(f"  there is no AUC: {figures['auc_undefined']}")


@click.command()
@click.option("--data", type=PATH, help="The labelled images.")
@click.option("--scores", type=PATH, help="Instead: an .npz file with anyone's score matrix.")
@click.option("--split", type=options.choice("test", "val"), default="test", show_default=True)
@click.option("--world", type=options.choice("closed", "open"), default="closed", show_default=True)
@click.option("--top-k", type=POSITIVE, help="[default: 1]")
@options.running
@options.as_json
def evaluate(
    data: Path | None,
    scores: Path | None,
    split: str,
    world: str,
    top_k: int | None,
    batch_size: int | None,
    as_json: bool,
    **loading: Any,
) -> int:
    """Measure AUC and accuracies by the papers' protocol."""
    if bool(data) == bool(scores):
        raise click.UsageError("give either --data or --scores")
    if data:
        from czsl_rt.runtime import evaluation
        from czsl_rt.runtime.loading import open_model

        model = open_model(loading.pop("model"), **loading)
        dataset = evaluation.read_for(model.card, data)
        log.info("back end: %s", model.backend.name)
        figures = evaluation.evaluate(model, dataset, split, model.world(world), top_k or 1, batch_size)
    else:
        from czsl_rt.scoring.score_files import evaluate_file

        figures = evaluate_file(scores or Path(), top_k)
    if as_json:
        click.echo(json.dumps(figures))
    else:
        print_figures(figures)
    return options.SOME_UNREADABLE if figures.get("unreadable") else 0


@click.command()
@options.model
@click.option("--data", type=PATH, help="Also compare vectors, first answers and AUC on its validation images.")
@options.as_json
def verify(model: Path | None, data: Path | None, as_json: bool) -> None:
    """Check a model folder's files, and that every usable back end agrees."""
    from czsl_rt.data.folder import Folder
    from czsl_rt.runtime import evaluation, verifying
    from czsl_rt.runtime.loading import model_path, open_model

    folder = Folder.open(model_path(model))
    rows = list(verifying.verify(folder, open_model(model), evaluation.read_for(folder.card, data) if data else None))
    for row in () if as_json else rows:
        keys = [key for key in ("probe_cosine", "mean_cosine", "top1_agreement", "auc") if row.get(key) is not None]
        figures = ", ".join(f"{key.replace('_', ' ')} {row[key]:.5f}" for key in keys)
        click.echo(f"{row['backend']} on {row['device']}: {row['problem'] or 'ok'}" + f" ({figures})" * bool(figures))
    if as_json:
        click.echo(json.dumps(rows))
    if not rows:
        raise CzslError("no back end can run here; `czsl-rt info` says why")
    if failed := [row["backend"] for row in rows if row["problem"]]:
        raise CzslError(f"{', '.join(failed)} failed the check")


@click.command()
@options.model
@options.as_json
def info(model: Path | None, as_json: bool) -> None:
    """Show the model, the usable back ends, and why each other one is not."""
    from czsl_rt.data.folder import Folder
    from czsl_rt.runtime import backends
    from czsl_rt.runtime.loading import model_path

    path = model_path(model)
    folder = Folder.open(path) if model or path.exists() else None
    described: dict[str, Any] = {"model": None}
    if folder:
        card, vocabulary = folder.card, folder.card.vocabulary
        described = {
            "model": str(path),
            "method": card.method,
            "backbone": card.backbone,
            "precisions": folder.precisions,
        }
        described |= {"compact": bool(folder.encoder["merge"]), "recipe": asdict(card.recipe)}
        described |= {"attrs": vocabulary.attrs, "objs": vocabulary.objs, "default_world": vocabulary.default_world}
        described["pairs"] = {
            "seen": len(vocabulary.seen),
            "closed": len(vocabulary.listed),
            "open": len(vocabulary.attrs) * len(vocabulary.objs),
        }
        described |= {
            "calibration": {world: asdict(fit) for world, fit in card.calibration.items()} or "uncalibrated"
        } | folder.build
    usable = {
        f"{name} on {'cuda' if on_gpu else 'cpu'}": backends.obstacle(name, on_gpu, folder.precisions if folder else [])
        or "usable"
        for name, on_gpu in backends.CHOICES
    }
    if as_json:
        click.echo(json.dumps(described | {"backends": usable}))
        return
    for key, value in described.items():
        click.echo(f"{key.replace('_', ' '):22}{_plain(value)}")
    click.echo("back ends, fastest first:")
    for name, state in usable.items():
        click.echo(f"  {name:26}{state}")


def _plain(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{key.replace('_', ' ')} {_plain(inner, True)}" for key, inner in value.items()) or "none"
        return f"({text})" if nested else text
    if isinstance(value, list | tuple):
        return ", ".join(map(_plain, value))
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

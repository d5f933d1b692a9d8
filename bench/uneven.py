"""The default method on uneven targets, with a frozen backbone, against logistic regression. See docs/accuracy.md."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import typer
from features import BACKBONES, Case, load
from regimes import PAIRS, REGIMES, tasks
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from tables import Save, show
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.data.index import UNLABELLED
from fastuda.evaluation.estimates import opinion_of
from fastuda.evaluation.metrics import Tally
from fastuda.methods.fitting.neighbours import fit_neighbour_head
from fastuda.methods.fitting.probe import fit_probe

BINS = 10
Row = dict[str, object]
_fitted: dict[bytes, tuple[Callable[[Tensor], np.ndarray], torch.nn.Module]] = {}


def baselines(case: Case) -> tuple[Tensor, Tensor]:
    """The probabilities of the probe, which shares no code with fastuda, and those of `--method source`."""
    source = case.problem.source
    if (key := source.features[:, :2].numpy().tobytes()) not in _fitted:
        units = normalize(source.features, dim=1)
        centre = units.mean(0)
        spread = (units - centre).square().sum(1).mean().sqrt()
        probe = LogisticRegression(alpha=len(units) / 2500, class_weight="balanced", max_iter=1000)
        probe.fit((units - centre).numpy() / float(spread), source.labels.numpy())
        _fitted[key] = (
            lambda features: probe.predict_proba(((normalize(features, dim=1) - centre) / spread).numpy()),
            fit_probe(source, None, case.problem.classes),
        )
    predict, head = _fitted[key]
    return torch.from_numpy(predict(case.problem.target)).float(), head(case.problem.target).p


def judge_confidence(p: Tensor, truth: Tensor) -> Row:
    """An image of an unknown class counts as an error."""
    confidence, labels = p.max(1)
    gaps, known = confidence - (labels == truth).float(), truth != UNLABELLED
    found = {
        "calibration": float((confidence * BINS).long().clamp_max(BINS - 1).bincount(gaps).abs().sum()) / len(p),
        "estimate": 100 * abs(float(gaps.mean())),
    }
    if known.all():
        return found
    tally = Tally(tuple(map(str, range(p.shape[1] + 1))), p.shape[1])
    tally.add(p, torch.where(known, truth, p.shape[1]).numpy())
    return found | {"auroc": roc_auc_score(known, confidence), "h_score": tally.metrics()["h_score"]}


def measure(case: Case) -> Row:
    (probe, source), head = baselines(case), fit_neighbour_head(case.problem)
    p, known = head(case.problem.target).p, case.truth[case.truth != UNLABELLED]
    row = {name: case.accuracy(each.argmax(1)) for name, each in {"probe": probe, "source": source, "auto": p}.items()}
    shares = opinion_of(head, case.problem.target).shares - known.bincount(minlength=p.shape[1]) / len(known)
    row |= {"gain": row["auto"] - row["probe"], "shares": 50 * float(shares.abs().sum())}
    row |= {f"probe {name}": value for name, value in judge_confidence(probe, case.truth).items()}
    return row | judge_confidence(p, case.truth)


def values(rows: list[Row], name: str, **wanted: object) -> list[float]:
    return [row[name] for row in rows if name in row and row.items() >= wanted.items()]


def gain_table(rows: list[Row]) -> list[list[object]]:
    def cell(backbone: str, **wanted: object) -> str:
        gains = values(rows, "gain", backbone=backbone, **wanted)
        return f"{mean(gains):+.1f} ({min(gains):+.1f})"

    def overall(backbone: str, name: str) -> float:
        return mean(mean(values(rows, name, backbone=backbone, regime=regime)) for regime in REGIMES)

    def losing(backbone: str) -> str:
        gains = values(rows, "gain", backbone=backbone)
        return f"{sum(gain < -5 for gain in gains)} of {len(gains)}"

    lines = {regime.capitalize(): lambda backbone, regime=regime: cell(backbone, regime=regime) for regime in REGIMES}
    lines["Mean of the regimes"] = lambda backbone: f"{overall(backbone, 'gain'):+.1f}"
    lines["Tasks that lose over 5 points"] = losing
    lines["Accuracy: probe, `source`, `auto`"] = lambda backbone: ", ".join(
        f"{overall(backbone, name):.1f}" for name in ("probe", "source", "auto")
    )
    return [[title, *map(line, BACKBONES)] for title, line in lines.items()]


def trust_table(rows: list[Row]) -> list[list[object]]:
    lines = []
    for title, name, worst, digits in [
        ("Calibration error", "calibration", max, 3),
        ("Error of the estimated accuracy, in points", "estimate", max, 1),
        ("Unknown classes: AUROC", "auroc", min, 2),
        ("Unknown classes: H-score", "h_score", min, 1),
    ]:
        found = (values(rows, key, backbone=backbone) for backbone in BACKBONES for key in (name, f"probe {name}"))
        lines.append([title, *(f"{mean(each):.{digits}f} ({worst(each):.{digits}f})" for each in found)])
    found = (values(rows, "shares", backbone=backbone) for backbone in BACKBONES)
    shares = (cell for each in found for cell in (f"{mean(each):.1f} ({max(each):.1f})", ""))
    return [*lines, ["Share of the target that `class_shares` misplaces, in percent", *shares]]


def main(data: Path, only: str = "", draws: int = 4, save: Save = False) -> None:
    """DATA holds office31/, pacs/ and waste/. `--only tuning` leaves the tasks that were set aside unseen."""
    everything: list[Row] = []
    for part in [only] if only else PAIRS:
        rows = [
            measure(load(task, data, backbone))
            | {"backbone": backbone, "regime": task.regime, "pair": (task.source, task.target)}
            for backbone in BACKBONES
            for task in tasks(part, draws)
        ]
        everything += rows
        name = f"uneven-{part.replace(' ', '-')}"
        show(name, [f"Tasks: {part}", *BACKBONES], gain_table(rows), save)
        headings = [heading for backbone in BACKBONES for heading in (backbone, "Its probe")]
        show(f"{name}-trust", [f"Tasks: {part}", *headings], trust_table(rows), save)
    office = [row for row in everything if row["regime"] == "even" and row["pair"][0].startswith("office31")]
    office.sort(key=lambda row: row["pair"])
    pairs = dict.fromkeys(" to ".join(Path(name).name[0].upper() for name in row["pair"]) for row in office)
    lines = [
        [f"{backbone}, `{method}`", *(found := values(office, method, backbone=backbone)), mean(found)]
        for backbone in BACKBONES
        for method in ("source", "auto")
    ]
    show("office31-auto", ["Frozen", *pairs, "Mean"], lines, save)


if __name__ == "__main__":
    typer.run(main)

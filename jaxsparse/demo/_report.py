"""Scoring a prediction, and showing it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxsparse import viz
from jaxsparse.demo import _classes
from jaxsparse.demo._recipe import SCORED_SHARE, Recipe
from jaxsparse.demo._scans import Scan

_OTHER = "#cccccc"


@dataclasses.dataclass(frozen=True)
class ClassScore:
    label: int
    name: str
    training_share: float
    points: int
    iou: float | None  # None if neither the truth nor the prediction has the class
    scored: bool


@dataclasses.dataclass(frozen=True)
class Score:
    miou: float
    accuracy: float
    classes: list[ClassScore]
    unlearned_points: int  # whose label no training point has

    def __str__(self) -> str:
        width = max(len("class"), *(len(row.name) for row in self.classes))
        lines = [f"  label  {'class':{width}}     points    IoU"]
        for row in self.classes:
            iou = "    -" if row.iou is None else f"{row.iou:.3f}"
            note = "#" * round(20 * (row.iou or 0))
            if not row.scored:
                rare = f"under {SCORED_SHARE:.1%} of the training points"
                note = f"not scored: {rare if row.training_share < SCORED_SHARE else 'absent'}"
            lines.append(f"  {row.label:5}  {row.name:{width}}  {row.points:9,}  {iou}  {note}")
        if self.unlearned_points:
            lines.append(f"  {self.unlearned_points:,} points have labels that training never saw.")
        return "\n".join([*lines, f"\nmIoU {self.miou:.3f}, accuracy {self.accuracy:.3f}"])


def score(recipe: Recipe, truth: np.ndarray, prediction: np.ndarray) -> Score:
    """Intersection over union, by points. The mean is over classes that are common in training."""
    counted = ~np.isin(truth, recipe.ignored)
    truth, prediction = truth[counted], prediction[counted]
    classes = []
    for label, name, share in zip(recipe.labels, recipe.names, recipe.shares, strict=True):
        is_true, is_predicted = truth == label, prediction == label
        union = (is_true | is_predicted).sum()
        iou = float((is_true & is_predicted).sum() / union) if union else None
        scored = share >= SCORED_SHARE and iou is not None
        classes.append(ClassScore(label, name, share, int(is_true.sum()), iou, scored))
    scores = [row.iou or 0.0 for row in classes if row.scored] or [0.0]
    unlearned = len(truth) - sum(row.points for row in classes)
    return Score(float(np.mean(scores)), float((truth == prediction).mean()), classes, unlearned)


def palette(recipe: Recipe) -> dict[int, str]:
    """The commonest classes have the first pick of colours."""
    order = np.argsort(recipe.shares)[::-1]
    return _classes.palette({recipe.labels[i]: recipe.names[i] for i in order})


def draw(path: Path, scan: Scan, prediction: np.ndarray, recipe: Recipe, result: Score) -> None:
    """Truth beside prediction, from above and at a slant."""
    points = scan.cloud.points.astype(np.float64)
    low, high = np.quantile(points, [0.01, 0.99], axis=0)
    margin = 0.1 * (high - low).max()  # a few far points would shrink the rest
    shown = ((points >= low - margin) & (points <= high + margin))[:, :2].all(1)
    points = points[shown] - low
    if (high - low)[1] > 1.3 * (high - low)[0]:  # lay the long side across the page
        points = points[:, [1, 0, 2]] * [1, -1, 1]
    (cy, cp), (sy, sp) = np.cos([0.5, 0.6]), np.sin([0.5, 0.6])
    slanted = points @ np.array([[cy, sy, 0], [-sy * sp, cy * sp, cp], [sy * cp, -cy * cp, sp]]).T

    views = (slanted, points)
    heights = [np.clip(np.ptp(v[:, 1]) / (np.ptp(v[:, 0]) or 1), 0.25, 1.2) for v in views]
    figure = Figure(figsize=(14, 5.6 * sum(heights) + 1), dpi=120, layout="constrained")
    axes = figure.subplots(2, 2, height_ratios=heights)
    colors = palette(recipe)
    unknown = np.setdiff1d(scan.labels, recipe.labels)
    other = min(recipe.labels) - 1
    truth = np.where(np.isin(scan.labels, unknown), other, scan.labels)
    style: Any = {"names": dict.fromkeys(colors, ""), "palette": colors | {other: _OTHER}}
    for row, view in zip(axes, views, strict=True):
        for ax, labels in zip(row, (truth, prediction), strict=True):
            viz.birds_eye(view, labels[shown], **style, legend=False, ax=ax).set_axis_off()
    axes[0, 0].set_title("Truth", fontsize=15)
    axes[0, 1].set_title(f"Prediction: mIoU {result.miou:.2f}", fontsize=15)
    keys = [
        Patch(color=colors[row.label], label=row.name + f"  {row.iou:.2f}" * row.scored)
        for row in result.classes
        if row.iou is not None
    ]
    keys += [Patch(color=_OTHER, label="not trained on")] * bool(len(unknown))
    legend = {"title": "IoU", "frameon": False, "fontsize": 11, "ncols": len(keys) // 30 + 1}
    figure.legend(handles=keys, loc="outside right center", **legend)
    figure.suptitle(f"Held out: {scan.name}", color="0.35", parse_math=False)
    figure.savefig(path)

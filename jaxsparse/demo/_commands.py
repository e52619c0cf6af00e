"""What ``demo`` and ``predict`` do, from their parsed arguments."""

import dataclasses
import json
import shlex
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from flax import nnx

from jaxsparse import viz
from jaxsparse.demo import _recipe, _report, _scans
from jaxsparse.demo._checkpoints import Run
from jaxsparse.demo._crops import Crops
from jaxsparse.demo._info import kernels_in_use
from jaxsparse.demo._model import outline, segment
from jaxsparse.demo._training import train
from jaxsparse.io import PointCloud, read_points, write_points
from jaxsparse.io._files import WRITABLE, replacing

_STEPS_ON_SCANS, _STEPS_ON_STREETS = 500, 200
_MOST_POINTS_IN_VIEW = 500_000


def demo(args: Namespace) -> None:
    """Trains on all scans but the last, and scores that."""
    started = time.perf_counter()
    if args.scans:
        split = _scans.from_files(
            args.scans, args.label, columns=args.columns, decimal=args.decimal
        )
    else:
        print("No scan was given, so the data is synthetic: streets scanned by ray casting.")
        split = _scans.streets()
    held_out = split.held_out
    recipe = _recipe.choose(split, args.voxel_size, args.features, args.ignore)
    if np.isin(held_out.labels, recipe.ignored).all():
        raise ValueError(f"--ignore leaves no point of {held_out.name} to score.")
    sources = f"{len(split.training)} scans" if split.training[1:] else split.training[0].name
    print(f"Training  {sources}: {sum(len(scan.cloud) for scan in split.training):,} points")
    print(f"Held out  {held_out.name}: {len(held_out.cloud):,} points")
    print(f"Inputs    {', '.join(['height', *recipe.fields])}; voxel size {recipe.voxel_size:g}")
    print(f"Kernels   {kernels_in_use()}\n")

    run = Run.start(args.out, split.training, recipe, args.seed, args.restart)
    steps = args.steps or (_STEPS_ON_SCANS if args.scans else _STEPS_ON_STREETS)
    state = train(recipe, Crops(split.training, recipe, args.seed), run, steps, args.save_every)
    if skipped := int(state.skipped):
        print(f"{skipped} of {run.step} batches did not fit the capacities, and were passed over.")
    prediction, confidence = segment(state.weights, recipe, held_out.cloud, held_out.name)
    result = _report.score(recipe, held_out.labels, prediction)
    print(f"\n{result}\n")

    picture, page = args.out / "prediction.png", args.out / "prediction.html"
    points = args.out / f"prediction.{'ply' if held_out.cloud.las_header is None else 'laz'}"
    with replacing(picture) as draft:
        _report.draw(draft, held_out, prediction, recipe, result)
    with replacing(page) as draft:
        every = len(prediction) // _MOST_POINTS_IN_VIEW + 1
        names, palette = (
            dict(zip(recipe.labels, recipe.names, strict=True)),
            _report.palette(recipe),
        )
        shown = held_out.cloud.points[::every], prediction[::every]
        viz.view(*shown, names=names, palette=palette).save(draft)
    _write(points, held_out.cloud, {"prediction": prediction, "confidence": confidence})
    metrics = dataclasses.asdict(result) | {
        "held_out": held_out.name,
        "training": [scan.name for scan in split.training],
        "synthetic": not args.scans,
        "voxel_size": recipe.voxel_size,
        "steps": run.step,
        "skipped_steps": skipped,
        "seed": args.seed,
        "kernels": kernels_in_use(),
        "seconds": round(time.perf_counter() - started, 1),
    }
    with replacing(args.out / "metrics.json") as draft:
        draft.write_text(json.dumps(metrics, indent=2) + "\n")
    print(f"Wrote to {args.out}, after {metrics['seconds']:.0f} s:")
    print(f"  {picture.name:16} truth beside prediction")
    print(f"  {page.name:16} the prediction in 3-D, for a browser")
    print(f"  {points.name:16} the held-out points, with their prediction and confidence")
    print(f"  {'metrics.json':16} the scores")
    model = shlex.quote(str(args.out))
    print(f"To label another scan: python -m jaxsparse predict SCAN --model {model}")


def predict(args: Namespace) -> None:
    """Labels a scan with the newest checkpoint of a run."""
    suffix = args.scan.suffix.lower() if args.scan.suffix.lower() in WRITABLE else ".ply"
    out = args.out or Path(f"{args.scan.stem}.predicted{suffix}")
    if out.suffix.lower() not in WRITABLE or not out.parent.is_dir():
        raise ValueError(f"--out must be a {', '.join(WRITABLE)} file in a folder that exists.")
    if out.exists() and out.samefile(args.scan):
        raise ValueError(f"--out would overwrite the scan {args.scan}. Choose another name.")
    if args.field.strip().lower() in ("", "x", "y", "z", "confidence"):
        raise ValueError(f"--field cannot be {args.field!r}. Choose another name.")
    run = Run.find(args.model)
    recipe = _recipe.Recipe(**run.description()["recipe"])
    cloud = read_points(args.scan, columns=args.columns, decimal=args.decimal)
    finite = np.isfinite(cloud.points).all(1)
    if not finite.any():
        raise ValueError(f"{args.scan} holds no finite points.")
    if not finite.all():
        print(f"Leaving out {np.count_nonzero(~finite):,} points that are not finite.")
    cloud = cloud[finite]
    for warning in recipe.warnings(cloud):
        print(f"warning: {warning}", file=sys.stderr)
    like = nnx.state(outline(recipe))
    prediction, confidence = segment(run.restore("weights", like), recipe, cloud, str(args.scan))
    _write(out, cloud, {args.field: prediction, "confidence": confidence})
    print(f"Labelled {len(cloud):,} points with the checkpoint of step {run.step}:")
    for label, name in zip(recipe.labels, recipe.names, strict=True):
        if count := np.count_nonzero(prediction == label):
            print(f"  {label:5}  {name:{max(map(len, recipe.names))}}  {count:9,}")
    print(f"Wrote {out}, with the fields {args.field} and confidence.")


def _write(path: Path, cloud: PointCloud, results: dict[str, np.ndarray]) -> None:
    """The cloud with its results, and those of its own fields that any format can hold."""
    kept = {
        name: values
        for name, values in cloud.fields.items()
        if cloud.las_header is not None or _is_plain(values)
    }
    if lost := [name for name in cloud.fields if name not in kept]:
        print(f"{path.name} cannot hold the fields {', '.join(lost)}, and goes without them.")
    write_points(path, dataclasses.replace(cloud, fields=kept), results)


def _is_plain(values: np.ndarray) -> bool:
    if values.dtype.kind in "iu":
        return bool((abs(values) < 2**53).all())
    return values.dtype.kind in "bf" and values.ndim <= 2

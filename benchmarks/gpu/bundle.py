"""Packs the peers and the test data into one file, small enough to carry to a card's machine."""

import argparse
import importlib.metadata
import lzma
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUNDLE = ROOT / "build" / "gpu-bundle.tar.xz"
_PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]
# spconv holds each kernel once for every architecture, so a long memory halves its wheel.
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 1 << 27}]


def pack(python_version: str, data: Path) -> None:
    """Each wheel goes in unzipped, as ``wheels/NAME-VERSION``."""
    BUNDLE.parent.mkdir(exist_ok=True)
    partial = BUNDLE.with_suffix(".part")
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        download += ["--only-binary=:all:", f"--python-version={python_version}"]
        download += [f"--platform={platform}" for platform in _PLATFORMS]
        download += ["-c", str(ROOT / "constraints.txt")]
        subprocess.run([*download, "-r", Path(__file__).with_name("requirements.txt")], check=True)
        with (
            lzma.open(partial, "w", filters=_FILTERS) as file,
            tarfile.open(fileobj=file, mode="w|", dereference=True) as archive,
        ):
            for wheel in sorted(Path(folder).glob("*.whl")):
                unzipped = Path(folder, "-".join(wheel.name.split("-")[:2]))
                with zipfile.ZipFile(wheel) as contents:
                    contents.extractall(unzipped)
                archive.add(unzipped, f"wheels/{unzipped.name}")
            for part in ("clouds", "golden/ops"):
                if (data / part).is_dir():
                    archive.add(data / part, f"data/{part}")
    partial.replace(BUNDLE)


def _is_needed(wheel: Path) -> bool:
    def release(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:3]]

    name, version = wheel.name.split("-")
    try:
        return release(importlib.metadata.version(name)) < release(version)
    except importlib.metadata.PackageNotFoundError:
        return True


def unpack(folder: Path) -> list[Path]:
    """Unpacks the bundle, if there is one. Returns the folders that belong on the path."""
    if not BUNDLE.exists():
        return []
    folder /= f"bundle-{BUNDLE.stat().st_size}"
    if not (folder / "complete").exists():
        with tarfile.open(BUNDLE, "r|xz") as archive:
            archive.extractall(folder, filter="data")
        (folder / "complete").touch()
    if (folder / "data").is_dir():
        os.environ.setdefault("JAXSPARSE_DATA", str(folder / "data"))
    return [wheel for wheel in sorted((folder / "wheels").iterdir()) if _is_needed(wheel)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.bundle", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of the card's machine")
    pack(parser.parse_args().python_version, Path(os.environ.get("JAXSPARSE_DATA", "../shared")))
    print(f"Wrote {BUNDLE}: {BUNDLE.stat().st_size / 2**20:.1f} MiB")

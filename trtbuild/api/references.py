"""What `verify` compares an engine with: its model, another engine, or stored results."""

from __future__ import annotations

from pathlib import Path

from trtbuild.artifact.edges import Edges
from trtbuild.calibration.arrays import read_arrays
from trtbuild.calibration.data import array_files
from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.runtime.edges import normalised
from trtbuild.runtime.session import Session, run_sample
from trtbuild.shapes.feeds import Feed


class OtherSession:
    """The answers of another engine, or of the model, to the samples of the one checked."""

    def __init__(self, checked: Session, other: Session, label: Path) -> None:
        self._other, self._label = other, label
        ours, theirs = ((each.edges or Edges()).preprocess for each in (checked, other))
        if theirs and not ours:
            raise InputError(
                f"{label} takes uint8 pictures, and the engine to verify takes floats",
                hint="give the two the other way round",
            )
        self._preprocess = None if theirs else ours
        own, others = ([spec.name for spec in each.inputs] for each in (checked, other))
        if set(own) != set(others):
            raise InputError(
                f"{label} has other inputs than the engine to verify",
                f"it takes {', '.join(others)}, and not {', '.join(own)}",
                hint="compare two that come from one model",
            )

    def __call__(self, sample: Sample) -> Feed:
        feed = normalised(sample.feed, self._preprocess) if self._preprocess else sample.feed
        return run_sample(self._other, Sample(f"{sample.source}, on {self._label}", feed))


class Stored:
    """The expected outputs in a folder, in the order of the samples."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = array_files([str(folder)])
        self._remaining = iter(self._files)

    def __call__(self, sample: Sample) -> Feed:
        path = next(self._remaining, None)
        arrays = None if path is None else read_arrays(path)
        if not isinstance(arrays, dict):
            raise self._mismatch(f"{self._folder} has no .npz for {sample.source}")
        return arrays

    def check_spent(self, samples: int) -> None:
        if samples != len(self._files):
            raise self._mismatch(
                f"{self._folder} has {len(self._files)} files for {samples} samples"
            )

    def _mismatch(self, message: str) -> InputError:
        return InputError(message, hint=f"fill it with `trtbuild run MODEL DATA -o {self._folder}`")

"""What is known of an engine's answers, in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trtbuild.artifact.manifest import Manifest


def _with(remedies: Sequence[str] | None) -> str:
    return f", with {' and '.join(remedies)}" if remedies else ""


def checks(manifest: Manifest) -> Iterator[str]:
    checked, verified = manifest.checked, manifest.verified
    if checked and checked.samples:
        yield (
            f"Checked the graph on the CPU, on {checked.samples} of {checked.of:,} samples: "
            f"worst error {checked.cpu_error:.2e}, of {checked.tolerance:g} allowed"
        )
        if checked.spread:
            yield f"  rounding noise alone moves this quantised model by {checked.spread:.2e}"
    elif manifest.options.get("no_check"):
        yield "Not checked: --no-check was given"
    elif manifest.batched is None and not verified:
        yield "Not checked: it is from an earlier trtbuild"
    elif not (checked or verified):
        yield "Not checked: the build had no samples; --data or --verify-data gives some"
    if checked:
        yield from (f"Left out, as it changed the answers: {name}" for name in checked.dropped)
        yield from (f"Not checked: {note}" for note in checked.unchecked)
    if verified:
        yield (
            f"Verified on {verified.gpu}{_with(verified.remedies)}: {verified.cases:,} "
            f"case{'s' * (verified.cases != 1)}, worst error {verified.worst_error:.2e}"
        )
    elif checked and checked.gpu:
        yield (
            f"Checked the engine on {checked.gpu}{_with(checked.remedies)}, on the smallest and "
            f"the largest of them: worst error {checked.gpu_error:.2e}"
        )
    else:
        yield "The engine has not been run; on its GPU, `trtbuild verify` checks it"

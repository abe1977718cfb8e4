"""Print docs/api.md from the docstrings: `make generate`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

import trtbuild
from trtbuild import flags

PACKAGE = griffe.load("trtbuild", search_paths=[Path(trtbuild.__file__).parents[1]])
RESULTS = (
    "api.bench.Benchmark", "runtime.bench.Timing", "runtime.bench.Throughput",
    "runtime.profiling.Profile", "runtime.profiling.Row",
    "shapes.merging.Cover", "shapes.ranges.Range",
    "shapes.signature.TensorSpec", "verification.cases.Case", "verification.compare.Difference",
    "verification.compare.Mismatch", "verification.agreement.Agreement",
)  # fmt: skip
OPERATORS = ("plugins.spec.Operator", "plugins.launch.Launcher", "plugins.compiler.Program")


def signature(function: griffe.Function, name: str) -> str:
    parts = []
    for given in function.parameters:
        if given.kind.name == "keyword_only" and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(given.kind.name, "")
        default = f"={given.default}" if given.default is not None and not stars else ""
        parts += [] if given.name in ("self", "cls") else [stars + given.name + default]
    return f"{name}({', '.join(parts)})"


def paragraphs(thing: griffe.Object) -> Iterator[str]:
    for section in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        else:
            yield "\n".join(
                f"- `{x.name}`: {' '.join(x.description.split())}" for x in section.value
            )


def members(kind: griffe.Class) -> Iterator[str]:
    """Yield a table of those that have a docstring, and a list of the others."""
    options = flags.of(trtbuild.BuildOptions) if kind.name.endswith("Options") else {}
    rows, others = [], []
    for name, member in (kind.all_members if options else kind.members).items():
        if not name.startswith("_") or (name == "__call__" and member.docstring):
            label = f"`{signature(member, name) if member.is_function else name}`"
            about = options[name].help if name in options else " ".join(paragraphs(member))
            rows += [f"| {label} | {' '.join(about.split())} |"] if about else []
            others += [] if about else [label]
    yield from [f"Members: {', '.join(others)}{', and:' if rows else '.'}"] if others else []
    yield from ["\n".join(["| Member | |", "|---|---|", *rows])] if rows else []


def entry(path: str) -> Iterator[str]:
    thing = PACKAGE[path]
    yield f"### {path if path == 'plugins.register' else thing.name}"
    if thing.is_class and (
        bases := [b.name for b in thing.resolved_bases if b.name in trtbuild.__all__]
    ):
        yield f"Extends [{bases[0]}](#{bases[0].lower()})."
    if thing.is_function:
        text = f"{signature(thing, f'trtbuild.{path}')} -> {thing.returns}"
        yield "```python\n" + textwrap.fill(text, 100, subsequent_indent="    ") + "\n```"
    yield from paragraphs(thing)
    if thing.is_class and (start := thing.members.get("__init__")) and start.docstring:
        yield from paragraphs(start)
    if thing.is_class:
        yield from members(thing)


if __name__ == "__main__":
    functions = [name for name in trtbuild.__all__ if name.islower()]
    sections = {
        "Functions": [*functions, "plugins.register"],
        "Classes": [name for name in trtbuild.__all__ if name not in functions],
        "Inside results": RESULTS,
        "For an operator's author": OPERATORS,
    }
    print("<!-- make generate -->\n# Python API")
    for title, paths in sections.items():
        print(f"\n## {title}", *(text for path in paths for text in entry(path)), sep="\n\n")

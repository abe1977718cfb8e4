"""Describe the public interface as JSON, so that a release's can be compared with today's.

To pin a release: PYTHONPATH=ITS_CHECKOUT python tests/release/surface.py > FOLDER/surface.json
"""

import dataclasses
import importlib
import inspect
import json
import os

import click

import trtbuild
from trtbuild.cli.main import main

OPERATOR_API = [
    "trtbuild.plugins:register",
    "trtbuild.plugins.arguments:struct",
    "trtbuild.plugins.compiler:Device",
    "trtbuild.plugins.compiler:Program",
    "trtbuild.plugins.launch:Launcher.__call__",
    "trtbuild.plugins.launch:Launcher.zero",
    "trtbuild.plugins.launch:Launcher.tensor_map",
    "trtbuild.plugins.launch:Launcher.pixel_map",
    "trtbuild.plugins.spec:Operator",
    "trtbuild.plugins.spec:Tensor",
    "trtbuild.shapes.intervals:maximum",
    "trtbuild.shapes.intervals:minimum",
]


def find(path):
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def commands(command=main, path="trtbuild"):
    def parameter(given):
        info = given.to_info_dict()
        default = info["default"]
        return {
            "required": info["required"],
            "values": "none" if info.get("is_flag") else "many" if given.multiple else given.nargs,
            "default": os.fspath(default) if isinstance(default, os.PathLike) else default,
            "choices": list(info["type"].get("choices", ())),
        }

    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option)]
    found = {f"{path} argument {n}": parameter(p) for n, p in enumerate(arguments)}
    found |= {f"{path} {flag}": parameter(p) for p in options for flag in p.opts + p.secondary_opts}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= commands(command.get_command(context, name), f"{path} {name}")
    return found


def parameters(function):
    """Each one's name, kind and default, as one string."""
    found = []
    for p in inspect.signature(function).parameters.values():
        default = p.default.__name__ if inspect.isfunction(p.default) else repr(p.default)
        if p.name != "self":
            found.append(
                f"{p.kind.name.lower()} {p.name}{f'={default}' * (p.default is not p.empty)}"
            )
    return found


def _is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def members(kind):
    """The parameters of each method, and None for each other public member."""
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [base for base in kind.__mro__ if base.__module__.startswith("trtbuild")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    special = {"__init__", "__call__", "__enter__", "__exit__", "__bool__"}
    return {
        name: parameters(member) if _is_method(member := getattr(kind, name, None)) else None
        for name in sorted(names.union(fields))
        if name in special or not name.startswith("_")
    }


def interface(paths):
    found = {}
    for path in paths:
        if inspect.isclass(thing := find(path)):
            found |= {f"{path}.{name}": given for name, given in members(thing).items()}
        else:
            found[path] = parameters(thing)
    return found


def operators():
    kinds = find("trtbuild.plugins.catalogue:operators")()
    return {name: parameters(kind) for name, kind in kinds.items()}


if __name__ == "__main__":
    public = [f"trtbuild:{name}" for name in trtbuild.__all__]
    homes = [f"{find(path).__module__}:{find(path).__name__}" for path in public]
    surface = {
        "commands": commands(),
        "python": interface(public + OPERATOR_API),
        "homes": dict(zip(homes, public, strict=True)),
        "operators": operators(),
    }
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
        + "\n}"
        for title, rows in surface.items()
    )
    print("{" + ",\n".join(sections) + "}")

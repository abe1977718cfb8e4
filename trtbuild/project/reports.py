"""The outcomes of a check, in the forms that CI systems show."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from trtbuild.errors import printable


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    passed: bool
    details: Sequence[str] = ()
    seconds: float = 0.0


def junit(title: str, outcomes: Sequence[Outcome]) -> str:
    root, failures = ElementTree.Element("testsuites"), sum(not o.passed for o in outcomes)
    suite = ElementTree.SubElement(
        root, "testsuite", name=printable(title), tests=str(len(outcomes)), failures=str(failures)
    )
    for outcome in outcomes:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=printable(title),
            name=printable(outcome.name),
            time=f"{outcome.seconds:.2f}",
        )
        note = ElementTree.SubElement(case, "system-out" if outcome.passed else "failure")
        note.text = "\n".join(map(printable, [outcome.status, *outcome.details]))
        if not outcome.passed:
            note.set("message", printable(": ".join([outcome.status, *outcome.details[:1]])))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def markdown(title: str, outcomes: Sequence[Outcome]) -> str:
    def plain(text: str) -> str:
        text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return re.sub(r"([\\`*\[\]|~$#]|\b_|_\b)", r"\\\1", text)

    lines = [f"### {plain(title)}", "", "| | Name | Result | Details |", "|---|---|---|---|"]
    for o in outcomes:
        details = "<br>".join(map(plain, o.details))
        lines.append(
            f"| {'✅' if o.passed else '❌'} | {plain(o.name)} | {plain(o.status)} | {details} |"
        )
    return "\n".join(lines) + "\n"

"""Linear relations between input axes, such as mask = past + new, and profiles that obey them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtbuild.compiler.analysis.dry_run import DryRun
from trtbuild.compiler.analysis.runnable import FreeDim, Runnable, free_dims, together
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.model.structure import name_of, op
from trtbuild.shapes.ranges import CORNERS, Point, Range, Ranges, between, envelope, typical
from trtbuild.shapes.symbolic import Expr, Size, linear_terms, substitute, symbols

_MOST_TERMS, _MOST_AXES = 3, 12
"""Of the sums that are looked for in the samples, and of the axes that they are drawn from."""
_MOST_PROFILES = 4


@dataclass(frozen=True)
class Relation:
    """An axis that grows with others, so that its min and max follow from theirs."""

    target: FreeDim
    terms: tuple[tuple[int, FreeDim], ...]
    constant: int = 0
    formula: Size | None = None
    """What it is instead of their sum, as when it follows from the longest of some lengths."""

    def at(self, point: Point) -> int:
        if self.formula:
            tables = {"dim": point.shapes, "value": point.values}
            return int(substitute(self.formula, lambda s: tables[s.op][s.args[0]][s.args[1]]))
        return self.constant + sum(factor * dim.get(point) for factor, dim in self.terms)

    def holds(self, points: Iterable[Point]) -> bool:
        return all(self.at(point) == self.target.get(point) for point in points)

    def __str__(self) -> str:
        terms = [f"{factor} x " * (factor != 1) + str(dim) for factor, dim in self.terms]
        offset = f" {'+-'[self.constant < 0]} {abs(self.constant)}" if self.constant else ""
        return f"{self.target} = {self.formula or ' + '.join(terms)}{offset}"


def related(point: Point, relations: Iterable[Relation]) -> Point:
    for relation in relations:
        point = relation.target.set(point, max(relation.at(point), 0))
    return point


def obeying(profile: Ranges, relations: Sequence[Relation]) -> Ranges:
    return between(*(related(Point.at(profile, corner), relations) for corner in CORNERS))


def pooled(graph: ir.Graph, profile: Ranges) -> Ranges:
    """Give the elements of a shape tensor one range, from 1, if their largest is taken."""
    found = dict(profile)
    for value in graph.inputs:
        bounds = profile[name_of(value)]
        if (own := bounds.values) and own.opt[1:] and "ReduceMax" in map(op, value.consumers()):
            low, high = ((end,) * len(own.opt) for end in (min(1, *own.min), max(own.max)))
            found[name_of(value)] = replace(bounds, values=Range(low, own.opt, high))
    return found


def may_be_related(graph: ir.Graph, profile: Ranges, points: Sequence[Point]) -> bool:
    """Return whether no one input has all the axes that vary, as it has a batch and a length."""
    groups = together(free_dims(graph, Point.at(profile, "opt")), points)
    owners = [{name for name, _ in dim.axes} for dim in groups if len({*map(dim.get, points)}) > 1]
    return len(owners) > 1 and not set.intersection(*owners)


def learn_relations(model: ir.Model, dry_run: DryRun, points: Sequence[Point]) -> list[Relation]:
    """Return the relations that hold at all the points, and that are no coincidence.

    One is taken if the graph shows it, if more points bear it out than it takes to fit it, or if
    a dry run fails off it and passes along it.
    """
    groups, point = together(free_dims(model.graph, points[0]), points), points[-1]

    def is_needed(relation: Relation) -> bool:
        if len(relation.terms) > 1 and len(points) >= len(relation.terms) + 3:
            return True
        off = (relation.target.set(point, max(relation.at(point) + n, 0)) for n in (-1, 1))
        along = (
            related(dim.set(point, dim.get(point) + 1), [relation]) for _, dim in relation.terms
        )
        is_binding = any(dry_run.trace(p).fault for p in off)
        return is_binding and not any(dry_run.trace(p).fault for p in along)

    shown = (relation for relation in _from_the_graph(model, groups) if relation.holds(points))
    return _consistent(itertools.chain(shown, filter(is_needed, _from_samples(groups, points))))


def corners_that_run(model: ir.Model, profile: Ranges) -> Ranges:
    """Return the profile, or if it does not run, one that obeys the graph's relations and does."""
    dry_run = DryRun(model)

    def runs(ranges: Ranges) -> bool:
        return not any(dry_run.trace(Point.at(ranges, corner)).fault for corner in CORNERS)

    if runs(profile):
        return profile
    groups = together(
        free_dims(model.graph, Point.at(profile, "opt")), [Point.at(profile, c) for c in CORNERS]
    )
    other = obeying(profile, _consistent(_from_the_graph(model, groups)))
    return other if runs(other) else profile


Fitted = list[tuple[Ranges, list[Relation]]]


def fit_profiles(
    model: ir.Model, runnable: Runnable, counts: Mapping[Point, int], most: int = _MOST_PROFILES
) -> Fitted | None:
    """Return few profiles that hold the samples and whose corners run, each with its relations.

    If one will not do, the samples at the min of some axis are set apart, as a decoder's first are.
    """
    points, usual = sorted(counts, key=Point.sort_key), typical(counts)
    whole = envelope([{name: p.range_of(name) for name in p.shapes} for p in (usual, *points)])
    found = learn_relations(model, runnable.dry_run, points)
    for relations in (found, []) if found else ([],):
        profile = obeying(whole, relations)
        if not any(runnable.fault(Point.at(profile, corner)) for corner in ("min", "max")):
            return [(profile, relations)]
    groups = together(free_dims(model.graph, usual), points)[:_MOST_AXES] if most > 1 else []
    for allowed, dim in itertools.product(range(1, most), groups):
        least = min(map(dim.get, points))
        first = {point: n for point, n in counts.items() if dim.get(point) == least}
        rest = {point: n for point, n in counts.items() if point not in first}
        one = fit_profiles(model, runnable, first, 1) if rest else None
        if one and (others := fit_profiles(model, runnable, rest, allowed)):
            return one + others
    return None


def _from_the_graph(model: ir.Model, groups: Sequence[FreeDim]) -> Iterator[Relation]:
    """Yield what must hold for two sizes to broadcast, unless one of them is 1."""
    homes = {
        Expr("value" if dim.is_value else "dim", *axis): dim for dim in groups for axis in dim.axes
    }
    for lone, other in shapes_of(model).broadcasts:
        if isinstance(lone, Expr) and lone in homes and (linear := linear_terms(other)):
            factors, constant = linear
            if all(symbol in homes and factor > 0 for symbol, factor in factors.items()):
                terms = tuple((factor, homes[symbol]) for symbol, factor in factors.items())
                yield Relation(homes[lone], terms, constant)
            elif all(symbol.op == "value" and symbol in homes for symbol in symbols([other])):
                terms = tuple((1, homes[symbol]) for symbol in symbols([other]))
                yield Relation(homes[lone], terms, formula=other)


def _from_samples(groups: Sequence[FreeDim], points: Sequence[Point]) -> Iterator[Relation]:
    varying = [dim for dim in groups if len({*map(dim.get, points)}) > 1][:_MOST_AXES]
    for count, target in itertools.product(range(1, _MOST_TERMS + 1), varying):
        for others in itertools.combinations([d for d in varying if d is not target], count):
            spreads = [
                max(sizes) - min(sizes)
                for d in (target, others[0])
                for sizes in [[*map(d.get, points)]]
            ]
            factor = max(spreads[0] // spreads[1], 1) if count == 1 else 1
            relation = Relation(target, tuple((factor, dim) for dim in others))
            relation = replace(relation, constant=target.get(points[0]) - relation.at(points[0]))
            if relation.holds(points):
                yield relation


def _consistent(candidates: Iterable[Relation]) -> list[Relation]:
    """Return those that give no axis twice, and none from one that a later relation gives."""
    found: list[Relation] = []
    for relation in candidates:
        used = {dim for each in found for dim in (each.target, *(d for _, d in each.terms))}
        if relation.target not in used | {dim for _, dim in relation.terms}:
            found.append(relation)
    return found

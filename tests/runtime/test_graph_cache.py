from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.runtime.graph_cache import GraphCache


def serve(cache, keys):
    """How often each context was given a shape. A slot is its profile and its context."""
    wear = Counter()
    for key in keys:
        if cache.find(key) is None:
            old = cache.make_room(key)
            cache.held[key] = old if old and old[0] == key[0] else (key[0], object())
            wear[cache.held[key]] += 1
    return wear


def drawn(shapes, calls, profiles=1):
    return [(n % profiles, n) for n in np.random.default_rng(0).choice(shapes, calls)]


@given(st.integers(1, 6), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=400))
def test_the_capacity_holds_and_no_profile_is_left_without_a_slot(capacity, keys):
    cache, used = GraphCache(capacity), set()
    for key in keys:
        serve(cache, [key])
        used.add(key[0])
        assert key in cache.held
        assert {profile for profile, _ in cache.held} == used
        assert len(cache.held) <= max(capacity, len(used))


def test_rare_shapes_take_turns_in_one_context_of_each_profile():
    wear = serve(GraphCache(16), drawn(range(20), 20_000, profiles=3))
    assert len(wear) <= 16 + 3
    assert sum(count for _, count in wear.most_common(3)) > 0.99 * wear.total()
    assert wear.total() < 0.25 * 20_000


def test_a_run_of_new_shapes_does_not_unseat_the_common_ones():
    cache, common = GraphCache(4), drawn(range(3), 100)
    serve(cache, [*common, *((0, n) for n in range(10, 60))])
    assert not serve(cache, common)


def test_the_entries_follow_the_traffic_even_into_another_profile():
    cache, later = GraphCache(4), [(1, n % 3) for n in range(600)]
    serve(cache, [*drawn(range(8), 5_000), *later])
    assert not serve(cache, later)


def test_a_slot_that_could_not_be_filled_is_not_missed():
    cache = GraphCache(2)
    serve(cache, [(0, 0), (0, 1), (0, 2)])
    assert cache.find((0, 3)) is None
    assert cache.make_room((0, 3)) is not None
    serve(cache, [(0, 4), (0, 5), (0, 6)])
    assert len(cache.held) == 2

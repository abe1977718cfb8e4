from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtbuild.runtime.slots import Slots


def serve(slots, keys):
    """How often each context was given a shape. A slot is its profile and its context."""
    wear = Counter()
    for key in keys:
        if slots.find(key) is None:
            old = slots.make_room(key)
            slots.held[key] = old if old and old[0] == key[0] else (key[0], object())
            wear[slots.held[key]] += 1
    return wear


def drawn(shapes, calls, profiles=1):
    return [(n % profiles, n) for n in np.random.default_rng(0).choice(shapes, calls)]


@given(st.integers(1, 6), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=400))
def test_the_capacity_holds_and_no_profile_is_left_without_a_slot(capacity, keys):
    slots, used = Slots(capacity), set()
    for key in keys:
        serve(slots, [key])
        used.add(key[0])
        assert key in slots.held
        assert {profile for profile, _ in slots.held} == used
        assert len(slots.held) <= max(capacity, len(used))


def test_rare_shapes_take_turns_in_one_context_of_each_profile():
    wear = serve(Slots(16), drawn(range(20), 20_000, profiles=3))
    assert len(wear) <= 16 + 3
    assert sum(count for _, count in wear.most_common(3)) > 0.99 * wear.total()
    assert wear.total() < 0.25 * 20_000


def test_a_run_of_new_shapes_does_not_unseat_the_common_ones():
    slots, common = Slots(4), drawn(range(3), 100)
    serve(slots, [*common, *((0, n) for n in range(10, 60))])
    assert not serve(slots, common)


def test_the_slots_follow_the_traffic_even_into_another_profile():
    slots, later = Slots(4), [(1, n % 3) for n in range(600)]
    serve(slots, [*drawn(range(8), 5_000), *later])
    assert not serve(slots, later)


def test_a_slot_that_could_not_be_filled_is_not_missed():
    slots = Slots(2)
    serve(slots, [(0, 0), (0, 1), (0, 2)])
    assert slots.find((0, 3)) is None
    assert slots.make_room((0, 3)) is not None
    serve(slots, [(0, 4), (0, 5), (0, 6)])
    assert len(slots.held) == 2

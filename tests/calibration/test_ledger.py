import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtbuild.calibration.tap.ledger import Ledger, SampleError


def key(rows):
    return (("x", (rows, 2), None),)


def add(ledger, rows, value=0):
    ledger.add(key(rows), lambda: {"x": np.full((rows, 2), value)})


def counts(folder):
    with Ledger(str(folder)).held() as lines:
        return dict(lines.values())


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), max_size=40), st.integers(1, 6))
def test_writers_that_take_turns_keep_every_count_and_a_bounded_set(calls, most):
    with tempfile.TemporaryDirectory() as folder:
        writers = [Ledger(folder, most, 1 << 20) for _ in range(3)]
        for number, (writer, rows) in enumerate(calls):
            add(writers[writer], rows, number)
        assert counts(folder) == Counter(key(rows) for _, rows in calls)
        assert len(writers[0].samples()) == min(most, len(calls))
        with writers[0].held() as lines:
            for path, call, line in writers[0].samples():
                x = np.load(path)["x"]
                assert (x == call).all() and lines[line][0] == key(len(x)) == key(calls[call][1])


def test_samples_stay_even_and_the_disk_flat_at_ten_times_the_calls():
    ledger, sizes, done = Ledger(".", 16, 1 << 20), [], 0
    for total in (50, 500, 5000):
        for done in range(done, total):  # noqa: B020
            add(ledger, 1 + done % 2)
        done = total
        calls = sorted(call for _, call, _ in ledger.samples())
        assert len(calls) == 16 and np.diff([*calls, total]).max() <= 2 * total / 16
        assert 5 <= sum(call % 2 for call in calls) <= 11  # In step with no cycle.
        sizes.append(size("."))
    assert max(sizes) < 1.05 * min(sizes)


def test_samples_keep_within_their_bytes():
    ledger = Ledger(".", 100, 5000)
    for _ in range(50):
        add(ledger, 50)
    assert 3000 < size("samples") <= 5000
    with pytest.raises(SampleError, match="16,000 bytes"):
        for _ in range(50):
            add(ledger, 1000)
    assert counts(".")[key(1000)] > 0 and size("samples") <= 5000


def test_a_line_that_a_kill_tore_costs_only_its_own_call():
    add(Ledger("."), 1)
    add(Ledger("."), 123456789)
    os.truncate("calls.txt", os.path.getsize("calls.txt") - 2)
    assert counts(".") == {key(1): 1}
    for rows in (2, 3, 2):
        add(Ledger("."), rows)
    assert counts(".") == {key(1): 1, key(2): 2, key(3): 1}

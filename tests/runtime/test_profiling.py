"""The arithmetic of a profile, and how it is shown."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tests import models
from tests.project.test_exports import ODD, Page
from trtbuild import serial
from trtbuild.api.bench import Benchmark
from trtbuild.artifact.backends import Backend
from trtbuild.cli.bench import summary
from trtbuild.gpu.cupti import Activity
from trtbuild.project.profiles import totals
from trtbuild.runtime.bench import Latency, Throughput, Timing
from trtbuild.runtime.layers import LayerInfo, precision
from trtbuild.runtime.pairing import paired
from trtbuild.runtime.profiling import MARK, Profile, Row, Seen, exclusive, tabulate


def kernel(start, end, name="k"):
    return Activity(1000 * start, 1000 * end, "kernel", name, (1, 1, 1))


def mark(at):
    return Activity(1000 * at, 1000 * at, *MARK)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), min_size=1))
def test_every_instant_counts_once(spans):
    trace = sorted(kernel(start, start + length) for start, length in spans)
    _, idle, busy = zip(*exclusive(trace), strict=True)
    covered = {t for start, length in spans for t in range(start, start + length)}
    assert sum(busy) == len(covered)
    assert sum(idle) + sum(busy) == (max(a.end for a in trace) - trace[0].start) / 1000


def test_kernels_of_one_name_go_to_their_own_segments_and_a_loops_are_summed():
    order = [(mark(0), None), *((kernel(0, 1), n) for n in (0, 1, 1)), (kernel(0, 1, "z"), 3)]
    survey = [Seen(a, n, 0, 2 if n == 3 else None) for a, n in [*order, (mark(0), None)]]

    def trace(delay):  # The second kernel begins early, and waits for the first.
        work = kernel(1, 5), kernel(2, 8), kernel(9, 12), kernel(32, 34 + delay, "z")
        return [mark(0), *work, mark(34 + delay)]

    def layers(segment):
        return [LayerInfo(f"s{segment}", "", "", "fp16", [f"n{segment}"], {})]

    rows = tabulate(survey, [trace(0), trace(900), trace(0)], layers)
    assert [(r.kind, r.nodes, r.microseconds, r.launches) for r in rows[:-1]] == [
        ("kernel", ["n0"], 4, 1),
        ("kernel", ["n1"], 6, 2),
        ("host", ["n2"], 20, 1),
        ("kernel", ["n3"], 2, 1),
    ]
    assert (rows[-1].kind, rows[-1].microseconds, rows[3].mean) == ("gaps", 2, 302)


def test_a_plans_kernels_find_their_layers():
    layers = [
        LayerInfo(name, kind, tactic, "", [], {})
        for name, kind, tactic in [
            ("__mye8_0_myl0_0", "shape_call", ""),
            ("__myl_FcAdd_myl0_1", "runtime_fusion", ""),
            ("/out/MatMul_myl0_2", "gemm", "__myelin_CASK_STUB"),
            ("__myl_Cast_myl0_3", "kgen", "__myl_Cast_0x0123456789"),
            ("__myl_Tanh_myl0_4", "kgen", "__myl_Tanh_0x0123456789_vec"),
            ("__myl_Cast_myl0_5", "kgen", "__myl_Cast_0x0123456789"),
        ]
    ]
    cast, tanh = "__myl_Cast_0x0123456789_com", "__myl_Tanh_0x0123456789_com_vec"
    names = "sm80_matMul_pointwise", "reduce_k", "sm80_matMul", cast, tanh, cast, tanh
    assert paired([kernel(0, 1, name) for name in names], layers) == [1, 1, 2, 3, 4, 5, 4]


def test_a_loops_kernels_stay_with_its_layers():
    kinds = [("counter", "memset"), ("step", "gemm"), ("next", "add"), ("end", "cjmp")]
    layers = [LayerInfo(name, kind, "", "", [], {}) for name, kind in kinds]
    assert paired([kernel(0, 1, "matMul")] * 3, layers) == [1, 1, 1]


def test_a_layers_precision():
    def of(read, written):
        sides = {"Inputs": read, "Outputs": written}
        return precision({k: [{"Format/Datatype": t} for t in v] for k, v in sides.items()})

    assert of(["Int64", "Half"], ["Row major linear FP16 format"]) == "fp16"
    assert of(["uint8"], ["BFloat16"]) == "uint8->bf16"
    assert (of(["Float"], ["Int8"]), of([], [])) == ("fp32->int8", "")


def test_a_users_names_stay_text(cli):
    nodes = [ODD, "\x1b[2J", "c", "<img>"]
    rows = [Row("kernel", "<b>", 9, 9, 1, "fp16", nodes), Row("gaps", "gaps", 1, 1, 1, "", [])]
    time, rates = Latency(30, 30, 30), [Throughput(2, 1e5, 5e4)]
    timing = Timing({ODD: (1,)}, 1, time, time, rates, Profile(rows, 10.2, 25))
    result = Benchmark("a GPU", Backend("tensorrt", "10.16"), "fp16", 0, 1, [timing])
    text = summary(result)
    assert all(words in text for words in (ODD, "and 1 more", "90.0%", "add up to 10.0", "50,000"))
    Path("b.json").write_text(serial.dumps(result))
    cli(f"inspect {models.relu()} --html page.html --benchmark b.json")
    page = Page("page.html")
    assert all(words in page.text for words in (ODD, "<img>", "<b>", "10.2 µs", "50,000"))
    assert not {"script", "img", "b"} & {*page.tags} and "\x1b" not in text + page.text


def test_rows_that_do_not_add_up_say_so():
    time, rows = Latency(1, 1, 1), [Row("gaps", "gaps", 100, 100, 1, "", [])]
    said = (totals(Timing({}, 1, time, time, None, Profile(rows, t, 1))) for t in (95, 70))
    assert ["do not trust" in lines[-1] for lines in said] == [False, True]


def test_streams_are_numbers_in_range(cli):
    for value, words in (("0", "from 1 to 64"), ("1,x", "not a list of numbers")):
        assert words in cli(f"bench m.engine --streams {value}", status=2).stderr

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, message_factory, text_format
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import ROOT
from trtbuild import InputError
from trtbuild.shapes.pbtxt import format_ranges, parse_ranges, read_ranges
from trtbuild.shapes.ranges import Point, Range, typical
from trtbuild.shapes.syntax import parse_shapes

shapes = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=4).map(tuple)
values = st.builds(Range, shapes.filter(len), shapes, shapes)
ranges = st.dictionaries(st.text(), st.builds(Range, shapes, shapes, shapes, st.none() | values))


@given(ranges)
def test_any_ranges_survive_the_file(written):
    read = parse_ranges(format_ranges(written))
    assert read == written
    assert list(read) == sorted(written)


def test_the_packaged_descriptor_is_the_proto_file_compiled():
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}", "--descriptor_set_out=new"]
    subprocess.run([*protoc, "shape_range.proto"], check=True)
    read = descriptor_pb2.FileDescriptorSet.FromString
    packaged = ROOT / "trtbuild/shapes/shape_range.desc"
    assert read(Path("new").read_bytes()) == read(packaged.read_bytes())


def test_it_parses_under_paddles_schema():
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", package="paddle")
    record = file.message_type.add(name="Record")
    record.field.add(name="name", number=1, type="TYPE_STRING", label="LABEL_REQUIRED")
    names = ["min_shape", "max_shape", "opt_shape", "min_value", "max_value", "opt_value"]
    for number, name in enumerate(names, 2):
        record.field.add(name=name, number=number, type="TYPE_INT32", label="LABEL_REPEATED")
    file.message_type.add(name="All").field.add(
        name="shape_range_info", number=1, type_name=".paddle.Record", label="LABEL_REPEATED"
    )
    message = message_factory.GetMessages([file])["paddle.All"]()
    text_format.Parse(
        format_ranges({"x": Range((1,), (2,), (3,), Range((4,), (5,), (6,)))}), message
    )
    assert [getattr(message.shape_range_info[0], name)[0] for name in names] == [1, 3, 2, 4, 6, 5]


def test_paddles_own_files_open_whole(paddle_files, cli):
    paths = list(paddle_files.glob("*.pbtxt"))
    assert paths
    for path in paths:
        names = {line for line in path.read_text().splitlines() if "name:" in line}
        assert len(read_ranges(path)) == len(names)
        assert f"{len(names)} tensors" in cli("inspect", path).stdout


def test_the_first_duplicate_wins():
    text = 'shape_range_info { name: "x" max_shape: 1 } shape_range_info { name: "x" max_shape: 2 }'
    assert parse_ranges(text)["x"].max == (1,)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_comments_and_lists(encoding):
    text = '# note\r\n\r\nshape_range_info { name: "图" min_shape: [1, 2] max_shape: [3, 4] }'
    Path("r.pbtxt").write_bytes(text.encode(encoding))
    assert read_ranges(Path("r.pbtxt")) == {"图": Range((1, 2), (), (3, 4))}


def test_a_broken_line_is_located():
    with pytest.raises(InputError, match=r"3:\d+.*min_shap"):
        parse_ranges('shape_range_info {\n name: "x"\n min_shap: 1\n}')


def test_opt_is_a_sample_that_occurred():
    points = [Point({"x": shape}) for shape in [(1, 9), (1, 8), (2, 7), (3, 7), (9, 9)]]
    assert typical(dict.fromkeys(points, 1)).shapes == {"x": (2, 7)}
    assert typical(dict.fromkeys(points, 1) | {points[4]: 2}) == points[4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ids:1x8,mask:2x9", {"ids": (1, 8), "mask": (2, 9)}),
        ("'in:0':1x3,b:0:4", {"in:0": (1, 3), "b:0": (4,)}),
        ("a:[1, 3], b:(2,),c:scalar", {"a": (1, 3), "b": (2,), "c": ()}),
    ],
)
def test_shapes_as_typed(text, expected):
    assert parse_shapes(text, "S") == expected


@pytest.mark.parametrize("text", ["", "1x8", "a:1x", "a:1,8", "a:1x8,a:1x8", "a:1.5"])
def test_shapes_mistyped(text):
    with pytest.raises(InputError):
        parse_shapes(text, "S")

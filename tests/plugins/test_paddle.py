"""The references for Paddle's operators, against Paddle itself."""

import numpy as np
import pytest

from trtbuild.plugins.fpn.levels import varied_boxes
from trtbuild.plugins.fpn.proposals import CollectFpnProposals, DistributeFpnProposals

pytestmark = pytest.mark.full


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.mark.parametrize("pixel_offset", [False, True])
@pytest.mark.parametrize("counts", [[300], [111, 0, 989]])
def test_distribute(paddle, counts, pixel_offset):
    rois, counts = varied_boxes(np.random.default_rng(0), sum(counts)), np.int32(counts)
    rois[0], rois[1] = (300, 300, 10, 10), (5, 5, 5, 5)
    edges = np.float32([112, 224, 448]).view(np.int32)[:, None] + np.arange(-30, 10, dtype=np.int32)
    rois[2:122, :2], rois[2:122, 2:] = 0, edges.view(np.float32).reshape(-1, 1) - pixel_offset
    theirs, their_restore, their_counts = paddle.vision.ops.distribute_fpn_proposals(
        paddle.to_tensor(rois), 2, 5, 4, 224, pixel_offset, paddle.to_tensor(counts)
    )
    padded = np.concatenate([rois, rois[:9]])
    ours, our_counts, restore = DistributeFpnProposals(pixel_offset=pixel_offset).reference(
        padded, counts
    )
    np.testing.assert_array_equal(our_counts, [x.numpy() for x in their_counts])
    np.testing.assert_array_equal(restore[: len(rois)], their_restore.numpy())
    for level, expected, count in zip(ours, theirs, our_counts.sum(1), strict=True):
        np.testing.assert_array_equal(level[:count], expected.numpy())


@pytest.mark.parametrize("limit", [50, 5000])
def test_collect(paddle, limit):
    random, counts = np.random.default_rng(0), np.int32([[111, 70], [3, 19], [40, 5]])
    rois = [varied_boxes(random, count) for count in counts.sum(1)]
    # No two are equal, since Paddle's CPU kernel leaves the order of ties open.
    scores = [random.random((len(boxes), 1), np.float32) for boxes in rois]
    given = ([paddle.to_tensor(x) for x in arrays] for arrays in (rois, scores, counts))
    theirs, their_counts = paddle._C_ops.collect_fpn_proposals(*given, limit)
    ours, our_counts = CollectFpnProposals(limit).reference(*rois, *scores, counts)
    np.testing.assert_array_equal(our_counts, their_counts.numpy())
    np.testing.assert_array_equal(ours[: our_counts.sum()], theirs.numpy())

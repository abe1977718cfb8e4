import numpy as np
import pytest

import trtbuild

pytestmark = pytest.mark.gpu
pytest.importorskip("transformers")


def test_a_seeded_rt_detr_in_fp16_is_finite():
    from tests.transformer_models import rt_detr

    feed = rt_detr(dynamo=False)[1]
    trtbuild.build("model.onnx", "m.engine", opt_shapes={"x": feed["x"].shape}, precision="fp16")
    assert np.isfinite(trtbuild.load("m.engine").run(feed)["y"]).all()

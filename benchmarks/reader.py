"""An ordinary application of the rapidocr package: reader.py [OPTION...] PICTURE...

It prints each picture's lines as JSON. Only with --swap does it know of trtbuild.
"""

import argparse
import json
import sys
import time

from rapidocr import RapidOCR
from rapidocr.inference_engine.onnxruntime import main as sessions

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--swap", action="store_true")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--side", type=int, default=736, help="The least that the detector gets.")
    parser.add_argument("--threads", type=int, default=-1, help="For ONNX Runtime.")
    parser.add_argument("pictures", nargs="+")
    given = parser.parse_args()
    if given.swap:
        import logging

        import trtbuild

        logging.getLogger("trtbuild").addHandler(logging.StreamHandler())
        logging.getLogger("trtbuild").setLevel(logging.INFO)
        sessions.InferenceSession = trtbuild.InferenceSession
    params = {"Global.log_level": "error", "Det.limit_side_len": given.side}
    read = RapidOCR(
        params=params | {"EngineConfig.onnxruntime.intra_op_num_threads": given.threads}
    )
    for _ in range(given.repeat):
        start = time.perf_counter()
        for picture in given.pictures:
            print(json.dumps(read(picture).txts))
        print(f"a round took {time.perf_counter() - start:.3f} s", file=sys.stderr)

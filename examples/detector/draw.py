"""Draw a detector's results over a photograph: `python draw.py ENGINE PHOTOGRAPH OUT.png`."""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

import trtbuild

NAMES = MaskRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
LEAST_SCORE = 0.5

engine, photograph, out = sys.argv[1:]
picture = ImageOps.exif_transpose(Image.open(photograph)).convert("RGB")
with trtbuild.load(engine) as session:
    found = session.run(np.asarray(picture, np.float32).transpose(2, 0, 1) / 255)

shown = np.flatnonzero(found["scores"] >= LEAST_SCORE)
pen = ImageDraw.Draw(picture)
for row in shown:
    colour = f"hsl({row * 47 % 360}, 90%, 55%)"
    mask = Image.fromarray(np.uint8(found["masks"][row, 0] > 0.5) * 110)
    pen.bitmap((0, 0), mask, colour)
    box = found["boxes"][row].tolist()
    pen.rectangle(box, outline=colour, width=2)
    pen.text((box[0] + 4, box[1] + 2), f"{NAMES[found['labels'][row]]} {found['scores'][row]:.2f}")
picture.save(out)
print(f"{out}: {len(shown)} detections")

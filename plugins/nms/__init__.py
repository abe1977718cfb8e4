"""Non-maximum suppression, with no cap on candidates."""

from trtbuild.plugins.nms.detections import Detections
from trtbuild.plugins.nms.indices import Nms
from trtbuild.plugins.nms.trim import Trim

OPERATORS = (Nms, Detections, Trim)

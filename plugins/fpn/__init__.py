"""The operators between a feature pyramid's proposals and its masks."""

from trtbuild.plugins.fpn.bilinear import Bilinear
from trtbuild.plugins.fpn.paste import PasteMasks
from trtbuild.plugins.fpn.proposals import CollectFpnProposals, DistributeFpnProposals
from trtbuild.plugins.fpn.roi_align import MultiLevelRoiAlign

OPERATORS = (Bilinear, MultiLevelRoiAlign, DistributeFpnProposals, CollectFpnProposals, PasteMasks)

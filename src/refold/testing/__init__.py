"""The contracts that every transform and every format must keep, ours and yours.

>>> check_transform({"resize": {"size": [16, 16]}})
"""

from refold.testing.formats import check_format
from refold.testing.transforms import check_transform, make_dataset

__all__ = ["check_format", "check_transform", "make_dataset"]

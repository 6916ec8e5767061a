import numpy as np
import pytest

from refold import RefoldError
from tests.support import recipe

IMAGE = np.ones((2, 2, 3), np.uint8)


@pytest.mark.parametrize("options", [{"size": [4, 6]}, {"multiple_of": 4}, {"square": True}])
def test_depth_of_another_size_than_its_image_is_never_padded(options):
    with pytest.raises(RefoldError, match=r"'depth'.*\(3, 3\)"):
        recipe({"pad": options}).apply_batch([{"image": IMAGE, "depth": np.ones((3, 3), np.float32)}])


def test_samples_that_share_their_boxes_and_depth_are_each_moved_once():
    sample = {"image": IMAGE, "boxes": np.array([[0.0, 0, 1, 1]]), "depth": np.ones((2, 2, 1))}
    batch, _ = recipe({"pad": {"size": [4, 6]}}).apply_batch([sample, sample])
    assert batch["boxes"].tolist() == [[[2, 1, 3, 2]]] * 2 and sample["boxes"].tolist() == [[0, 0, 1, 1]]
    np.testing.assert_array_equal(batch["depth"], [np.pad(np.ones((2, 2, 1)), [(1, 1), (2, 2), (0, 0)])] * 2)

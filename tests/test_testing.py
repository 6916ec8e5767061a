import numpy as np
import pytest

import refold
from refold.testing import check_transform


class Adds(refold.FieldTransform):
    def forward(self, value, field):
        return value + 1


@refold.register("test_wrong_inverse")
class WrongInverse(Adds):
    def backward(self, value, field):
        return value - 2

    def bound(self, field):
        return 0.5


@refold.register("test_inexact_inverse")
class InexactInverse(Adds):
    def backward(self, value, field):
        return value - 1.001


@refold.register("test_mixes_frames")
class MixesFrames(refold.FieldTransform):
    vectorized = True

    def forward(self, value, field):
        return value - value.mean()


@refold.register("test_unseeded")
class Unseeded(refold.FieldTransform):
    def forward(self, value, field):
        return value + np.float32(np.random.default_rng().random())


@refold.register("test_edits_input")
class EditsInput(refold.FieldTransform):
    def forward(self, value, field):
        value += 1
        return value


@refold.register("test_wrong_dtype")
class WrongDtype(refold.FieldTransform):
    def forward(self, value, field):
        return value.astype(np.float64)


@pytest.mark.parametrize(
    ("name", "error", "complaint"),
    [
        ("test_wrong_inverse", AssertionError, "the inverse is off by"),
        ("test_inexact_inverse", AssertionError, "declared exact"),
        ("test_mixes_frames", AssertionError, "a single frame and the whole episode differ"),
        ("test_unseeded", AssertionError, "differ in 'action'"),
        ("test_edits_input", refold.UsageError, "read-only"),
        ("test_wrong_dtype", refold.UsageError, "returned float64"),
    ],
)
def test_each_breach_of_the_contract_is_caught(name, error, complaint):
    with pytest.raises(error, match=complaint):
        check_transform({name: {"keys": ["action"]}})

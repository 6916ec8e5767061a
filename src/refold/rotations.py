"""Rotations in eight forms, as plain functions of arrays.

Every form is read into unit quaternions (x, y, z, w), and written from them. The numbers of a rotation or position
lie along the *first* axis, so that numpy works on long runs of each. Angles are in radians, and all is float64.
"""

from __future__ import annotations

import math

import numpy as np

from refold.data.parts import Form
from refold.data.values import Array
from refold.errors import DataError

# A vector that is shorter points wherever float32's rounding left it.
_SHORTEST = 1e-6
_LONGEST = 1e200
_FROM_WXYZ, _TO_WXYZ = np.array([1, 2, 3, 0]), np.array([3, 0, 1, 2])


def _product_table() -> Array:
    """Component i of the product of quaternions a and b is the sum of `table[i, j, k] * a[j] * b[k]`."""
    table = np.zeros((4, 4, 4))
    table[3, 3, 3] = 1
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        table[i, j, k] = table[i, i, 3] = table[i, 3, i] = 1
        table[i, k, j] = table[3, i, i] = -1
    return table


# Each formula that is linear in products of components is one matrix product. On a robot, numpy's calls are the cost.
_PRODUCT = _product_table()
_CROSS, _IDENTITY = _PRODUCT[:3, :3, :3].reshape(3, 9), np.eye(4)
_CONJUGATE = np.array([-1.0, -1.0, -1.0, 1.0])
_MATRIX = np.einsum("imb,maj,b->ijab", _PRODUCT, _PRODUCT, _CONJUGATE)[:3, :3]
_MATRIX = (_MATRIX + _MATRIX.swapaxes(2, 3)) / 2
_MATRICES = {
    "matrix": _MATRIX.reshape(9, 16),
    "rot6d_rows": _MATRIX[:2].reshape(6, 16),
    "rot6d_columns": _MATRIX.swapaxes(0, 1)[:2].reshape(6, 16),
}
_EULER = np.einsum("imx,mzy->ixyz", _PRODUCT[..., [3, 0]], _PRODUCT[:, [3, 2]][..., [3, 1]]).reshape(4, 8)
_SUMS = np.array([[0.0, 1, 0, 1], [0, -1, 0, 1], [1, 0, -1, 0], [1, 0, 1, 0]])


def to_quaternions(values: Array, form: Form) -> Array:
    """The nearest valid rotations. Numbers that mean none, such as six zeros, are a `DataError`.

    Quaternions and rotation vectors keep their sign. Of the other forms, which have none, w is not negative.
    """
    if not np.vdot(values, values) < _LONGEST:  # One call finds NaN, infinity, and whatever would overflow.
        _require(np.abs(values) < math.sqrt(_LONGEST), values, "is no rotation")
    if form in ("quat_xyzw", "quat_wxyz"):
        return _unit(values if form == "quat_xyzw" else values[_FROM_WXYZ], values)
    if form == "rotvec":
        half = _length(values) / 2
        return np.concatenate([values * (np.sin(half) / np.maximum(2 * half, 1e-300)), np.cos(half)[None]])
    if form == "euler_extrinsic_xyz":
        return shortest(_from_euler(values))
    if form == "euler_intrinsic_xyz":
        return shortest(inverse(_from_euler(-values)))
    flat = values.reshape(len(values), -1)
    quaternions = _from_matrices(_nearest_matrices(flat) if form == "matrix" else _gram_schmidt(flat))
    return (inverse(quaternions) if form == "rot6d_columns" else quaternions).reshape(4, *values.shape[1:])


def from_quaternions(quaternions: Array, form: Form, *, unfolded: bool = False) -> Array:
    """A rotation vector is at most pi long, or with `unfolded` keeps its quaternion's sign and reaches 2 pi."""
    if form in ("quat_xyzw", "quat_wxyz"):
        return quaternions if form == "quat_xyzw" else quaternions[_TO_WXYZ]
    if form == "rotvec":
        quaternions = quaternions if unfolded else shortest(quaternions)
        sine = _length(quaternions[:3])
        return np.asarray(quaternions[:3] * (2 * np.arctan2(sine, quaternions[3]) / np.maximum(sine, 1e-300)))
    if form == "euler_extrinsic_xyz":
        return _to_euler(quaternions)
    if form == "euler_intrinsic_xyz":
        return 0 - _to_euler(inverse(quaternions))
    return _linear(_MATRICES[form], _outer(quaternions, quaternions))


def multiply(first: Array, second: Array) -> Array:
    """The rotations whose matrices are `first @ second`."""
    return _linear(_PRODUCT.reshape(4, 16), _outer(first, second))


def inverse(quaternions: Array) -> Array:
    return np.asarray((quaternions.T * _CONJUGATE).T)


def rotate(quaternions: Array, vectors: Array) -> Array:
    matrices = from_quaternions(quaternions, "matrix").reshape(3, 3, *quaternions.shape[1:])
    return np.asarray(np.add.reduce(matrices * vectors, axis=1))


def shortest(quaternions: Array) -> Array:
    """Of q and -q, which are the same rotation, the one whose w is not negative."""
    return np.asarray(quaternions * np.copysign(1.0, quaternions[3]))


def angle_between(first: Array, second: Array) -> Array:
    turn = multiply(inverse(first), second)
    return np.asarray(2 * np.arctan2(_length(turn[:3]), np.abs(turn[3])))


def continuous(values: Array, form: Form) -> Array:
    """The same rotations, each written as near as it can be to the one before it on the last axis."""
    if form in ("quat_xyzw", "quat_wxyz"):
        return np.asarray(values * _signs_that_agree(values))
    if form != "rotvec":
        return np.unwrap(values)
    angles = _length(values)
    # No turn has no axis, so it takes the last one.
    known = np.maximum.accumulate(np.where(angles > 1e-12, np.arange(angles.shape[-1]), 0), axis=-1)
    axes = np.take_along_axis(values / np.maximum(angles, 1e-300), known[None], axis=-1)
    signs = _signs_that_agree(axes)
    return np.asarray(axes * signs * np.unwrap(angles * signs))


def _signs_that_agree(vectors: Array) -> Array:
    signs = np.ones(vectors.shape[1:])
    signs[..., 1:] = np.where(_dot(vectors[..., 1:], vectors[..., :-1]) < 0, -1, 1)
    return signs.cumprod(axis=-1)


def _from_euler(angles: Array) -> Array:
    half = angles / 2
    x, y, z = np.array([np.cos(half), np.sin(half)]).swapaxes(0, 1)
    return _linear(_EULER, _outer(_outer(x, y), z))


def _to_euler(quaternions: Array) -> Array:
    """By half the difference and half the sum of roll and yaw, which stay exact beside gimbal lock."""
    sums = _linear(_SUMS, quaternions)
    cosines, sines = sums[:2], sums[2:]
    halves, lengths = np.arctan2(sines, cosines), np.sqrt(cosines * cosines + sines * sines)
    difference, total = np.where(lengths < 1e-10, halves[::-1], halves)  # In the lock, yaw is 0.
    angles = np.array([total + difference, 2 * np.arctan2(*lengths) - math.pi / 2, total - difference])
    return np.asarray(angles - math.tau * np.rint(angles / math.tau))


def _gram_schmidt(values: Array) -> Array:
    """The matrices whose first row is along the first three numbers, and whose second is nearest to the others."""
    first = _unit(values[:3], values)
    second = _unit(values[3:] - _dot(first, values[3:]) * first, values)
    return np.concatenate([first, second, _cross(first, second)])


def _nearest_matrices(values: Array) -> Array:
    matrices = values.reshape(3, 3, -1)
    _require(_dot(_cross(*matrices[:2]), matrices[2]) > _SHORTEST**2, values, "is flat or a mirror, and so no rotation")
    noisy = np.abs(np.einsum("ikn,jkn->ijn", matrices, matrices) - np.eye(3)[..., None]).max(axis=(0, 1)) > 1e-6
    if noisy.any():
        left, _, right = np.linalg.svd(matrices[..., noisy].transpose(2, 0, 1))
        matrices = matrices.copy()
        matrices[..., noisy] = (left @ right).transpose(1, 2, 0)
    return matrices.reshape(values.shape)


def _from_matrices(matrices: Array) -> Array:
    outer = _MATRICES["matrix"].T.dot(matrices) + _IDENTITY.reshape(16, 1)
    # That is 4 q q^T, whose longest row is the most exact multiple of q.
    rows = _dot(outer.reshape(4, 4, -1), _IDENTITY.take(outer[::5].argmax(axis=0), 1)[:, None])
    return np.asarray(rows / np.copysign(_length(rows), rows[3]))


def _unit(vectors: Array, values: Array) -> Array:
    lengths = _length(vectors)
    _require(lengths > _SHORTEST, values, "has too little length or direction to be a rotation")
    return np.asarray(vectors / lengths)


def _require(is_valid: Array, values: Array, fault: str) -> None:
    if np.count_nonzero(is_valid) < is_valid.size:
        is_bad = np.broadcast_to(~is_valid, values.shape).any(axis=0)
        numbers = ", ".join(f"{number:.4g}" for number in values[:, is_bad][:, 0])
        raise DataError(f"[{numbers}] {fault}. Discard such an output of a policy. In data, fix it where it is made.")


def _linear(weights: Array, values: Array) -> Array:
    return np.asarray(weights.dot(values.reshape(len(values), -1))).reshape(len(weights), *values.shape[1:])


def _outer(first: Array, second: Array) -> Array:
    products: Array = first[:, None] * second
    return products.reshape(-1, *products.shape[2:])


def _cross(first: Array, second: Array) -> Array:
    return _linear(_CROSS, _outer(first, second))


def _dot(first: Array, second: Array) -> Array:
    sums: Array = np.add.reduce(first * second)
    return sums


def _length(vectors: Array) -> Array:
    lengths: Array = np.sqrt(np.add.reduce(vectors * vectors))
    return lengths

"""Runs beside TensorFlow, or beside torch and OpenCV: preset_images_side.py POLICY IN.npz OUT.npz. No refold."""

import sys

import numpy as np


def with_tensorflow(image, side, area=None):
    import tensorflow as tf

    resized = tf.image.resize(image, (side, side), "lanczos3", antialias=True)
    resized = tf.cast(tf.clip_by_value(tf.round(resized), 0, 255), tf.uint8)
    if area is None:
        return resized.numpy()
    margin = (1 - area**0.5) / 2
    floats = tf.image.convert_image_dtype(resized, tf.float32)[None]
    cropped = tf.image.crop_and_resize(floats, [[margin, margin, 1 - margin, 1 - margin]], [0], (side, side))[0]
    return tf.image.convert_image_dtype(tf.clip_by_value(cropped, 0, 1), tf.uint8, saturate=True).numpy()


def openvla(image):
    return {"image": with_tensorflow(image, 224, 0.9)}


def octo(image):
    return {"image_primary": with_tensorflow(image, 256, 0.9), "image_wrist": with_tensorflow(image, 128)}


def gr00t(image):
    import cv2

    def short_side(picture):
        size = [round(side * 256 / min(picture.shape[:2])) for side in picture.shape[1::-1]]
        return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)

    image = short_side(image)
    height, width = (int(side * 0.95) for side in image.shape[:2])
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return {"front": short_side(image[top : top + height, left : left + width])}


def smolvla(image):
    import torch

    shrink = max(image.shape[:2]) / 512
    height, width = (int(side / shrink) for side in image.shape[:2])
    floats = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
    resized = torch.nn.functional.interpolate(floats, (height, width), mode="bilinear", align_corners=False)
    return {"front": (torch.nn.functional.pad(resized, (512 - width, 0, 512 - height, 0))[0] * 2 - 1).numpy()}


if __name__ == "__main__":
    policy, images = globals()[sys.argv[1]], np.load(sys.argv[2])
    np.savez(sys.argv[3], **{f"{name}:{key}": out for name in images for key, out in policy(images[name]).items()})

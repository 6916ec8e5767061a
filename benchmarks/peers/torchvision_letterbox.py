"""Seconds for one letterbox in torchvision v2, on one thread: torchvision_letterbox.py IMAGE.npy."""

import sys
import timeit

import numpy as np
import torch
from torchvision.transforms import v2

torch.set_num_threads(1)
image = np.load(sys.argv[1])
letterbox = v2.Compose([v2.Resize((168, 224), v2.InterpolationMode.BILINEAR, antialias=True), v2.Pad([0, 28])])
# uint8 with its channels last in memory, which is torchvision's fastest path.
print(min(timeit.repeat(lambda: letterbox(torch.from_numpy(image).permute(2, 0, 1)), number=50, repeat=15)) / 50)

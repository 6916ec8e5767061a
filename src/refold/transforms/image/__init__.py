"""Steps on pictures, and on the depth, masks, intrinsics, boxes and points that follow them."""

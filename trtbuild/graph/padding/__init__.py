"""Turn the data-dependent sizes around NMS into padded tensors, so that nothing waits."""

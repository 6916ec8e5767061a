"""Feed training: the order of an epoch, the reading of samples, and the threads that put batches together."""

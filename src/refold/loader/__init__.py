"""Feed training: the order of a pass, the reading of samples, and the threads that put batches together."""

"""What the readers of raw recordings share."""

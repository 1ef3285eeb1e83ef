"""What operators read afterwards: the history and the metrics."""

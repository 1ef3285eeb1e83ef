"""One kernel across all its pods: its states, its events and its deadlines."""

"""What a kernel keeps in the session store, and how replicas share it."""

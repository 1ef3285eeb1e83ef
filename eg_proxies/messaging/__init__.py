"""Jupyter messages between notebooks and a kernel's pod, and what the gateway itself says in a notebook."""

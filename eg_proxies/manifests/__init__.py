"""The Kubernetes objects that a kernel needs, as plain JSON."""

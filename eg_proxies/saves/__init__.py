"""Carries a kernel's variables to a store and back. The gateway passes the bytes on, and never unpickles them."""

"""Other paths to the public classes, which a kernelspec's `class_name` may use."""

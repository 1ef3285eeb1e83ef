"""What all the kernels of one process share."""

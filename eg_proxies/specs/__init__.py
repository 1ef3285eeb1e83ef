"""Kernelspecs as a gateway offers them: their flavours, their display names, and what a start of each would do."""

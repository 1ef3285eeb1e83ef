"""The few types that every other package uses."""

"""The settings, the variables of a start, and the policy that results from both."""

"""From a start request to a pod whose kernel answers, and the removal of what a launch has made."""

"""The adapter to Enterprise Gateway (EG). No other package imports EG or touches its objects."""

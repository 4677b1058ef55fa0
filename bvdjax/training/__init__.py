"""Training all trials at once, on whatever devices there are."""

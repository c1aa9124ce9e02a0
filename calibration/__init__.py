"""What a model sees in flight, and what rounding does to it. Nothing here needs torch."""

"""Training data: readers for each layout, and the samples that are made from them."""

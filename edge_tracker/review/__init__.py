"""A recording or a flight log in the browser."""

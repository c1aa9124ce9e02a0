"""The video for a ground station, with the box drawn in."""

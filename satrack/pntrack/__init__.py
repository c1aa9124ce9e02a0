"""PNTrack: self-supervised adaptation from first boxes alone."""

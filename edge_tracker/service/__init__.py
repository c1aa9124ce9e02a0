"""The onboard service: frames in, results out."""

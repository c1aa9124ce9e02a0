"""From a checkpoint to a bundle: prune, export, calibrate, quantize, build, verify."""

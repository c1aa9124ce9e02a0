"""SATrack in PyTorch: the network, its losses, its data and its trainer."""

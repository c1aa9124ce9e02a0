"""Support for the ViT networks, which have no `start` graph, and for the verifiers of older bundles."""

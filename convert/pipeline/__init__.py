"""The steps of a build, from a request to a verified bundle."""

"""The networks, their checkpoints and published weights."""

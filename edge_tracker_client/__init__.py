"""The service's wire format and a client for it. This package needs only pyzmq."""

from edge_tracker_client.client import Client, ServiceError

__all__ = ["Client", "ServiceError"]

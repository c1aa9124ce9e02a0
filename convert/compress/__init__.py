"""Pruning, quantizing and half precision, and the measurements that guide them."""

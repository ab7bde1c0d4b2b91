"""Steering, seen from outside: which pods are released to which nodes, and what the Events say."""

"""Steering, seen from outside: which pods are sent to which nodes, and what the Events say."""

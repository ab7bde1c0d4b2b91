"""Turns a plan into Ray placement groups, and reads back what Ray holds.

`orders` says what is to be done, `jobs` sends an order through Ray's `dashboard`, and `script` carries it
out inside Ray. `standby` keeps a job waiting for orders, and `cleaner` clears our jobs away. `groups` gives
the groups their names.
"""

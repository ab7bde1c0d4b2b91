"""Turns a plan into Ray placement groups, and reads back what Ray holds.

`orders` says what to do, `jobs` sends it through `dashboard`, `script` does it inside Ray, and `survey` has
the answers. `groups` names the groups, and `hosts` works out what is free.
"""

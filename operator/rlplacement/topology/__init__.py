"""Levels, the label keys behind them, and the inventory of hosts."""

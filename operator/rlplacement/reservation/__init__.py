"""Turns a plan into Ray placement groups, and reads back what Ray holds."""

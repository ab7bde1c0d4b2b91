"""Converts RL frameworks' own cluster configs into specs. Pure: it imports none of the frameworks."""

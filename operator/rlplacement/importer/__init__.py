"""Converts RL frameworks' launch scripts and configs into specs. Pure: it imports none of the frameworks."""

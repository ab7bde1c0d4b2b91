"""The admission webhook: Ray labels and steering gates on pods, and the check of a placement's spec."""

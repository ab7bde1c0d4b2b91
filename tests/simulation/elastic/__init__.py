"""Jobs that grow and shrink: sizing, surplus replicas, spares and the order of repairs."""

"""What the controller and the webhook both stand on: settings, logs and the Kubernetes API."""

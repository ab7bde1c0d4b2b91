"""The test cluster: real Kubernetes and real KubeRay, on either of two back ends. See docs/development.md."""

"""The one version number of the package, the chart and the image."""

__version__ = "0.1.0"

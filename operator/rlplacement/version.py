"""The one version number of the package, the chart and the image, and the oldest Ray that they serve."""

__version__ = "0.3.0"

OLDEST_RAY = (2, 49)

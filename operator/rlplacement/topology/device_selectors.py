"""Reads the CEL selectors of DeviceClasses and claims, as far as they only compare attributes for equality.

The classes of the GPU, compute domain and network drivers are all of that form. Both a selector and a device
become a set of properties, and the selector matches the device if its set is a subset of the device's.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Each is a text such as `driver=string:gpu.nvidia.com` or `gpu.nvidia.com/index=int:0`.
Properties = frozenset[str]

# Tenants write selectors, and the controller keeps those of all namespaces while it counts.
_MAX_COMPARISONS = 16
_MAX_LENGTH = 256
_COMPARISON = re.compile(
    r"""device\.(?:driver|attributes\[['"](?P<domain>[-.\w]+)['"]\]\.(?P<name>\w+))"""
    r"""(?:\s*==\s*(?:'(?P<single>[^'\\]*)'|"(?P<double>[^"\\]*)"|(?P<int>\d+)|(?P<bool>true|false)))?"""
)


def selected_properties(selectors: Iterable[Mapping[str, Any]] | None) -> Properties | None:
    """What a device must have to pass all of the selectors, or None if one of them is of another form."""
    found = set[str]()
    for selector in selectors or ():
        for term in ((selector.get("cel") or {}).get("expression") or "").split("&&"):
            too_much = len(found) == _MAX_COMPARISONS or len(term.strip()) > _MAX_LENGTH
            if too_much or not (match := _COMPARISON.fullmatch(term.strip())):
                return None
            subject = f"{match['domain']}/{match['name']}" if match["name"] else "driver"
            if (text := match["single"] if match["double"] is None else match["double"]) is not None:
                found.add(f"{subject}=string:{text}")
            else:
                # An attribute that stands alone is a boolean which must be true.
                value = f"int:{match['int']}" if match["int"] else f"bool:{match['bool'] or 'true'}"
                found.add(f"{subject}={value}")
    return frozenset(found)


def properties_of(device: Mapping[str, Any], driver: str) -> Properties:
    found = {f"driver=string:{driver}"}
    for name, typed_value in (device.get("attributes") or {}).items():
        # An attribute without a domain of its own is in the driver's.
        subject = name if "/" in name else f"{driver}/{name}"
        for kind, value in typed_value.items():
            found.add(f"{subject}={kind}:{str(value).lower() if kind == 'bool' else value}")
    return frozenset(found)

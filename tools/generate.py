"""Write every generated file from its source: `make generate`. A unit test fails when one is stale."""

import json
import re
from pathlib import Path

import yaml

from rlplacement.api import crd
from rlplacement.version import __version__
from tools import fields, values

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "charts" / "rlplacement"
NOTICE = "# Written by `make generate` from operator/rlplacement/api. Do not edit.\n"


def files():
    """Return what each generated file should hold."""
    documented = values.read((CHART / "values.yaml").read_text())
    chart = (CHART / "Chart.yaml").read_text()
    wanted = {
        CHART / "Chart.yaml": re.sub(r"(?m)^(version|appVersion): .*$", rf"\1: {__version__}", chart),
        CHART / "values.schema.json": json.dumps(values.schema(documented), indent=2) + "\n",
        ROOT / "docs/reference/values.md": values.reference(documented),
        ROOT / "docs/reference/fields.md": fields.render(),
    }
    for definition in crd.definitions():
        name = definition["spec"]["names"]["plural"] + ".yaml"
        wanted[ROOT / "crds" / name] = NOTICE + _dump(definition)
        wanted[CHART / "templates/crds" / name] = _template(definition)
    return wanted


def _template(definition):
    # A template, since Helm never upgrades a chart's crds/ folder.
    metadata = definition["metadata"] | {"annotations": {"helm.sh/resource-policy": "keep"}}
    text = _dump(definition | {"metadata": metadata}).replace("{{", '{{ "{{" }}')
    return "{{- if .Values.crds.install }}\n" + NOTICE + text + "{{- end }}\n"


def _dump(definition):
    # Through JSON, so that shared objects don't become YAML anchors.
    return yaml.safe_dump(json.loads(json.dumps(definition)), sort_keys=False, width=110)


def main():
    for path, text in files().items():
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()

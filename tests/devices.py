"""Builders of the objects of Dynamic Resource Allocation, laid out as NVIDIA's driver lays them out."""

DOMAIN_DRIVER = "compute-domain.nvidia.com"
CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
GPU_CLASS = "gpu.nvidia.com"
NIC_CLASS = "nic.example.com"
DOMAIN_LABEL = "resource.nvidia.com/computeDomain"


def resource(kind, name, spec, **metadata):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def cel(expression):
    return [{"cel": {"expression": expression}}]


def device_class(name, expression=None, **spec):
    return resource(
        "DeviceClass", name, {"selectors": cel(expression or f"device.driver == '{name}'"), **spec}
    )


def classes():
    of_domain = f"device.attributes['{DOMAIN_DRIVER}']"
    channel = f"device.driver == '{DOMAIN_DRIVER}' && {of_domain}.type == 'channel' && {of_domain}.id == 0"
    return [device_class(CHANNEL_CLASS, channel), device_class(GPU_CLASS), device_class(NIC_CLASS)]


def resource_slice(driver, node, devices, *, generation=1):
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
    return resource("ResourceSlice", f"{node}-{driver}-{generation}", spec)


def channel_on(node):
    devices = [
        {"name": f"{kind}-0", "attributes": {"type": {"string": kind}, "id": {"int": 0}}}
        for kind in ("channel", "daemon")
    ]
    return resource_slice(DOMAIN_DRIVER, node, devices)


def devices_on(node, driver, count, *, generation=1, **fields):
    devices = [{"name": f"device-{index}", **fields} for index in range(count)]
    return resource_slice(driver, node, devices, generation=generation)


def template(name, class_name, count=1, *, claim=None, **exactly):
    request = {"name": name, "exactly": {"deviceClassName": class_name, "count": count, **exactly}}
    devices = {"requests": [request], **(claim or {})}
    return resource("ResourceClaimTemplate", name, {"spec": {"devices": devices}})


def channel_template(domain="ours"):
    config = {"opaque": {"driver": DOMAIN_DRIVER, "parameters": {"domainID": domain}}}
    return template("channel", CHANNEL_CLASS, claim={"config": [config]})


def allocated_claim(node, driver, *device_names, owner=None, **result):
    """Somebody's claim that holds these devices. `owner` is the UID of the pod that it was made for."""
    results = [{"driver": driver, "pool": node, "device": name, **result} for name in device_names]
    owners = {"ownerReferences": [{"kind": "Pod", "uid": owner}]} if owner else {}
    claim = resource("ResourceClaim", f"{node}-{device_names[0]}", {}, namespace="others", **owners)
    return claim | {"status": {"allocation": {"devices": {"results": results}}}}


def with_claims(group, *templates):
    """Has the Ray container of a worker group claim these templates' devices."""
    spec = group["template"]["spec"]
    spec["resourceClaims"] = [{"name": name, "resourceClaimTemplateName": name} for name in templates]
    spec["containers"][0].setdefault("resources", {})["claims"] = [{"name": name} for name in templates]
    return group

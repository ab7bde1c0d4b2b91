"""What a job needs to know of the cluster, beside its nodes."""

from collections import Counter
from typing import Any, NamedTuple

from rlplacement.cli.installation import deployment_of, find_deployments
from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.messages import note
from rlplacement.cli.site import Site
from rlplacement.topology.levels import GPU_DOMAIN_KEYS
from rlplacement.version import __version__


class Operator(NamedTuple):
    """The defaults are the chart's."""

    namespace: str = "rlplacement-system"
    service_account: str = "rlplacement-controller"
    image: str = f"localhost/rlplacement:{__version__}"
    pull_policy: str | None = None


def find_operator(kubectl: Kubectl, image: str | None, *, offline: bool) -> Operator:
    if image and offline:
        return Operator(image=image)
    try:
        controller, cause = deployment_of(find_deployments(kubectl), "controller"), "none is installed"
    except KubectlFailed as error:
        controller, cause = None, str(error)
    if controller is None:
        assumed = Operator(image=image) if image else Operator()
        advice = "" if image else f", with the image {assumed.image}; --operator-image names another"
        note(f"the operator was not found ({cause}), so it is taken to be in {assumed.namespace}{advice}")
        return assumed
    pod: dict[str, Any] = controller["spec"]["template"]["spec"]
    operator = Operator(controller["metadata"]["namespace"], pod["serviceAccountName"])
    if image:
        return operator._replace(image=image)
    if (version := controller["metadata"]["labels"].get("app.kubernetes.io/version")) != __version__:
        note(
            f"the job gets the client of the operator's version, {version}, and this command is {__version__}"
        )
    if pod.get("imagePullSecrets"):
        note("the job's pods pull the operator's image, which needs a Secret: name one in a --pod-template")
    container = pod["containers"][0]
    return operator._replace(image=container["image"], pull_policy=container.get("imagePullPolicy"))


def needs_compute_domain(kubectl: Kubectl, site: Site) -> bool:
    """Whether NVLink joins several nodes, as on NVL72. Pods reach each other over it only in a domain."""
    labels = [node["metadata"].get("labels", {}) for node in site.nodes]
    sizes = Counter((key, each[key]) for each in labels for key in GPU_DOMAIN_KEYS if each.get(key))
    if max(sizes.values(), default=0) < 2:
        return False
    if site.origin != "live":
        return True
    if "computedomains" in kubectl.run("api-resources", "--api-group=resource.nvidia.com", "-o", "name"):
        return True
    note("the nodes share NVLink cliques, but without NVIDIA's DRA driver the job gets no ComputeDomain")
    return False

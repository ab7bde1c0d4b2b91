"""Our admission webhook: the real mutations, without the server around them. It fails open."""

import jsonpatch

from rlplacement.webhook.labels import Node
from rlplacement.webhook.mutations import awaits_labels, mutate_binding, mutate_pod


class Webhook:
    def __init__(self, settings):
        self.settings = settings
        # The network asks each of its callers whether it was killed.
        self.up, self.killed = True, False

    def admit_pod(self, pod):
        if not self.up:
            return pod
        result = mutate_pod(pod, None, self.settings.levels, steering=self.settings.steering)
        return jsonpatch.apply_patch(pod, list(result.patch))

    def binding_annotations(self, pod, node):
        if not self.up or not awaits_labels(pod["metadata"]):
            return {}
        binding = {"metadata": {}}
        target = Node(node["metadata"]["name"], node["metadata"].get("labels") or {})
        result = mutate_binding(binding, pod["metadata"], target, self.settings.levels)
        return jsonpatch.apply_patch(binding, list(result.patch))["metadata"].get("annotations", {})

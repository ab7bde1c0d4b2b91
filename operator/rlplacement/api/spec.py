"""The spec of an RLPlacement.

These models check each object by itself. `planner.validate` checks the whole against the levels.
Attribute docstrings become the text of `kubectl explain`.
"""

import re
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt, model_validator

from rlplacement.api.fields import (
    MAX_COMPONENTS,
    Amount,
    Bytes,
    Count,
    CountOrZero,
    GpuRange,
    LevelName,
    Model,
    Name,
)
from rlplacement.api.selector import Selector

Role = Literal["Train", "Rollout", "Env", "Buffer", "Other"]
Strategy = Literal["Disaggregate", "Colocate", "Manual", "RayDefault"]
Layout = Literal["PerReplica", "PerHost", "Single"]

_ROLE_OF_WORD: dict[str, Role] = {
    "train": "Train",
    "actor": "Train",
    "critic": "Train",
    "ref": "Train",
    "reward": "Train",
    "rollout": "Rollout",
    "eval": "Rollout",
    "env": "Env",
    "buffer": "Buffer",
}
_BUILT_IN_RESOURCES = {"CPU", "GPU", "memory", "object_store_memory", "bundle"}


class Levels(Model):
    required: LevelName | None = None
    """The level at which the constraint must hold. With `preferred`, it is the fallback."""
    preferred: LevelName | None = None
    """The level at which the constraint holds if it can."""


class Constraint(Levels):
    """A level that is required, one that is preferred, or both."""

    @model_validator(mode="after")
    def _names_a_level(self) -> "Constraint":
        if self.required is None and self.preferred is None:
            raise ValueError("set required, preferred or both")
        return self


class Segment(Constraint):
    """Each run of `size` consecutive ranks stays in one domain."""

    size: Count
    """The ranks in a run. It divides the size of the next wider segment, and `workers`."""


class Near(Constraint):
    """Each worker shares a domain with its peer in another component."""

    component: Name
    """The component whose workers are the peers. This component is shared out evenly over them."""


class JobTopology(Levels):
    """Where the whole job goes."""

    max_hosts_per: Annotated[dict[LevelName, Count], Field(max_length=8)] = {}
    """The most hosts to use in each domain of a level, which leaves the rest for repairs."""


class Resources(Model):
    """What one worker needs."""

    gpu: Annotated[Amount, Field(le=1024)] = 0
    """The worker's footprint: a whole number of GPUs, or a fraction of one (0.25 is four to a GPU)."""
    cpu: Amount = 0
    """CPUs, as a number or a quantity such as 500m."""
    memory: Bytes = 0
    """Memory, in bytes or as a quantity such as 64Gi."""
    custom: Annotated[
        dict[Annotated[str, Field(min_length=1, max_length=317)], Amount], Field(max_length=16)
    ] = {}
    """Ray custom resources by name, including accelerators other than GPUs: NPU, TPU or neuron_cores."""

    @model_validator(mode="after")
    def _ray_can_reserve(self) -> "Resources":
        if not (self.gpu or self.cpu or self.memory or any(self.custom.values())):
            raise ValueError("a worker needs some gpu, cpu, memory or custom resource")
        for name, amount in {"gpu": self.gpu, **self.custom}.items():
            if amount > 1 and amount != int(amount):
                raise ValueError(f"{name} must be a whole number or a fraction of one, not {amount}")
        if built_in := sorted(_BUILT_IN_RESOURCES.intersection(self.custom)):
            raise ValueError(f"{built_in[0]} is one of Ray's own resources, not a custom one")
        return self


class Component(Model):
    """One part of the job: identical replicas, each of identical workers."""

    name: Name
    """The name by which the driver asks for it."""
    role: Role | None = None
    """Decides the component's pool. By default it follows from the first word of the name."""
    replicas: Count = 1
    """Independent copies."""
    min_replicas: CountOrZero | None = None
    """The replicas that are enough to be Ready; by default all. The others are placed as far as they fit."""
    workers: Count = 1
    """The ranks in one replica."""
    resources: Resources = Resources(cpu=1)
    """What one worker needs; one CPU if left out."""
    segments: Annotated[tuple[Segment, ...], Field(max_length=8)] = ()
    """Runs of consecutive ranks that each stay in one domain."""
    topology: Constraint | None = None
    """Keeps each replica in one domain."""
    spread: Constraint | None = None
    """Keeps replicas apart. A required spread puts no two in one domain."""
    node_selector: Selector | None = None
    """Limits the component to the Kubernetes nodes that match."""
    near: Near | None = None
    """Puts each worker close to a worker of another component."""
    per_host_of: Name | None = None
    """Runs one replica on each host that runs this other component."""
    pool: Name | None = None
    """The pool to take GPUs from, under the Manual strategy."""
    gpu_range: GpuRange | None = None
    """The pool's GPUs to fill, such as "0-3,8-11". Ranges that overlap time-share their GPUs."""

    @property
    def effective_role(self) -> Role:
        word = re.split(r"[-_.0-9]|(?<=[a-z])(?=[A-Z])", self.name, maxsplit=1)[0]
        return self.role or _ROLE_OF_WORD.get(word.lower(), "Other")


class Pool(Model):
    """An ordered list of GPUs. An entry also amends a generated pool of the same name."""

    name: Name
    """The name by which components refer to it."""
    hosts: Count | None = None
    """With gpusPerHost, how many hosts the pool has. Alone, the most hosts that its GPUs may lie on."""
    gpus_per_host: Annotated[StrictInt, Field(ge=1, le=1024)] | None = None
    """Puts GPU i on the pool's host i // gpusPerHost. GPUs that no range names are not reserved."""
    exclusive: LevelName | None = None
    """Keeps the placement's other pools out of this pool's domains at this level."""


class ClusterRef(Model):
    """The Ray cluster to place the job on, in the same namespace."""

    name: Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
    """The name of the RayCluster or RayJob."""
    kind: Literal["RayCluster", "RayJob"] = "RayCluster"
    """What the name refers to."""


class Repair(Model):
    """What happens when a group loses a host."""

    replan: StrictBool = True
    """Whether to rebuild a broken group elsewhere. If false, it waits for its hosts to return."""
    grace_period_seconds: Annotated[StrictInt, Field(ge=0, le=604_800)] = 120
    """How long a broken group may take to heal by itself before it is replanned."""
    spare_hosts_per: Annotated[dict[LevelName, Count], Field(max_length=8)] = {}
    """Running hosts to keep empty in each domain of a level that the plan uses, for repairs with no wait."""
    evacuate: StrictBool = False
    """Whether to move groups off a node that is at risk, and to hold off its drain until they have moved."""
    notice_seconds: Annotated[StrictInt, Field(ge=0, le=86_400)] = 300
    """The longest that the driver gets to save its work before an evacuation moves a group."""

    @property
    def wants_quick_moves(self) -> bool:
        """Whether groups move to hosts that are already running, so that our own delays are all the wait."""
        return self.evacuate or bool(self.spare_hosts_per)


class Scale(Model):
    """What `kubectl scale` and a HorizontalPodAutoscaler change."""

    component: Name
    """The component that is scaled."""
    replicas: CountOrZero | None = None
    """Overrides the component's `replicas`. The operator fills it in, since an autoscaler must read it."""


class PlacementSpec(Model):
    """The job's components and their constraints."""

    cluster_ref: ClusterRef
    """The Ray cluster to place the job on, in the same namespace."""
    strategy: Strategy = "Disaggregate"
    """How components are laid on pools of GPUs."""
    env_strategy: Literal["Default", "DeviceColocate"] = "Default"
    """DeviceColocate lays Env components over the GPUs of Rollout components."""
    layout: Layout = "PerReplica"
    """How bundles are cut into placement groups. The group is the unit of repair."""
    topology: JobTopology | None = None
    """Keeps the whole job in one domain. If left out, the job prefers one zone."""
    max_workers_per_host: Count | None = None
    """The most workers, of all components together, on one host."""
    use_head: StrictBool = False
    """Lets components run on the Ray head."""
    pools: Annotated[tuple[Pool, ...], Field(max_length=MAX_COMPONENTS)] = ()
    """The pools of the Manual strategy, or amendments to generated ones."""
    components: Annotated[tuple[Component, ...], Field(min_length=1, max_length=MAX_COMPONENTS)]
    """The parts of the job."""
    repair: Repair = Repair()
    """What happens when a group loses a host."""
    scale: Scale | None = None
    """What `kubectl scale` and a HorizontalPodAutoscaler change."""

    def wanted_replicas(self, component: Component) -> int:
        if self.scale and self.scale.component == component.name and self.scale.replicas is not None:
            return self.scale.replicas
        return component.replicas

    def needed_replicas(self, component: Component) -> int:
        """How many replicas are enough to be Ready. Scaling below `minReplicas` lowers this too."""
        wanted = self.wanted_replicas(component)
        return wanted if component.min_replicas is None else min(component.min_replicas, wanted)

    @property
    def can_start_smaller(self) -> bool:
        """Whether the job is Ready on fewer hosts than it wants."""
        return self.allows_surplus or bool(self.repair.spare_hosts_per)

    @property
    def allows_surplus(self) -> bool:
        return any(self.needed_replicas(each) < self.wanted_replicas(each) for each in self.components)

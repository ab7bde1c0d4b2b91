# Written by `make generate` from operator/rlplacement/api. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlplacements.rlplacement.io
spec:
  group: rlplacement.io
  scope: Namespaced
  names:
    kind: RLPlacement
    listKind: RLPlacementList
    plural: rlplacements
    singular: rlplacement
    shortNames:
    - rlp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Cluster
      type: string
      jsonPath: .spec.clusterRef.name
    - name: GPUs
      type: integer
      jsonPath: .status.plan.gpus
    - name: Racks
      type: integer
      jsonPath: .status.plan.domains.rack
    - name: Hosts
      type: integer
      jsonPath: .status.plan.domains.host
    - name: Placed
      type: integer
      jsonPath: .status.replicas
    - name: Wanted
      type: integer
      jsonPath: .status.wantedReplicas
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
      priority: 1
    - name: Strategy
      type: string
      jsonPath: .spec.strategy
      priority: 1
    - name: Domains
      type: string
      jsonPath: .status.plan.domains
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Places the components of an RL job on a Ray cluster, from the rack to the rank.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: Always rlplacement.io/v1alpha1.
            type: string
          kind:
            description: Always RLPlacement.
            type: string
          metadata:
            type: object
          spec:
            type: object
            required:
            - clusterRef
            - components
            properties:
              clusterRef:
                type: object
                required:
                - name
                properties:
                  name:
                    type: string
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                    description: The name of the RayCluster or RayJob.
                  kind:
                    type: string
                    enum:
                    - RayCluster
                    - RayJob
                    description: What the name refers to.
                    default: RayCluster
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: clusterRef cannot be changed; create another RLPlacement
                description: The Ray cluster to place the job on, in the same namespace.
              strategy:
                type: string
                enum:
                - Disaggregate
                - Colocate
                - Manual
                - RayDefault
                description: How components are laid on pools of GPUs.
                default: Disaggregate
              envStrategy:
                type: string
                enum:
                - Default
                - DeviceColocate
                description: DeviceColocate lays Env components over the GPUs of Rollout components.
                default: Default
              layout:
                type: string
                enum:
                - PerReplica
                - PerHost
                - Single
                description: How bundles are cut into placement groups. The group is the unit of repair.
                default: PerReplica
              topology:
                type: object
                properties:
                  required:
                    type: string
                    pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    maxLength: 32
                    description: The level at which the constraint must hold. With `preferred`, it is the fallback.
                  preferred:
                    type: string
                    pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    maxLength: 32
                    description: The level at which the constraint holds if it can.
                  maxHostsPer:
                    type: object
                    maxProperties: 8
                    additionalProperties:
                      type: integer
                      minimum: 1
                      maximum: 262144
                    description: The most hosts to use in each domain of a level, which leaves the rest for repairs.
                description: Keeps the whole job in one domain. If left out, the job prefers one zone.
              maxWorkersPerHost:
                type: integer
                minimum: 1
                maximum: 262144
                description: The most workers, of all components together, on one host.
              useHead:
                type: boolean
                description: Lets components run on the Ray head.
              pools:
                type: array
                maxItems: 64
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      type: string
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      maxLength: 63
                      description: The name by which components refer to it.
                    hosts:
                      type: integer
                      minimum: 1
                      maximum: 262144
                      description: With gpusPerHost, how many hosts the pool has. Alone, the most hosts that its
                        GPUs may lie on.
                    gpusPerHost:
                      type: integer
                      minimum: 1
                      maximum: 1024
                      description: Puts GPU i on the pool's host i // gpusPerHost. GPUs that no range names are
                        not reserved.
                    exclusive:
                      type: string
                      pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                      maxLength: 32
                      description: Keeps the placement's other pools out of this pool's domains at this level.
                  description: An ordered list of GPUs. An entry also amends a generated pool of the same name.
                description: The pools of the Manual strategy, or amendments to generated ones.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              components:
                type: array
                minItems: 1
                maxItems: 64
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      type: string
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      maxLength: 63
                      description: The name by which the driver asks for it.
                    role:
                      type: string
                      enum:
                      - Train
                      - Rollout
                      - Env
                      - Buffer
                      - Other
                      description: Decides the component's pool. By default it follows from the first word of the
                        name.
                    replicas:
                      type: integer
                      minimum: 1
                      maximum: 262144
                      description: Independent copies.
                      default: 1
                    minReplicas:
                      type: integer
                      minimum: 0
                      maximum: 262144
                      description: The replicas that are enough to be Ready; by default all. The others are placed
                        as far as they fit.
                    workers:
                      type: integer
                      minimum: 1
                      maximum: 262144
                      description: The ranks in one replica.
                      default: 1
                    resources:
                      type: object
                      properties:
                        gpu:
                          description: 'The worker''s footprint: a whole number of GPUs, or a fraction of one (0.25
                            is four to a GPU).'
                          x-kubernetes-preserve-unknown-fields: true
                          pattern: ^\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2}|[munkMGTPE]|[KMGTPE]i)?$
                          minimum: 0
                          maximum: 1024
                          not:
                            enum:
                            - true
                            - false
                          anyOf:
                          - multipleOf: 1
                          - maximum: 1
                        cpu:
                          description: CPUs, as a number or a quantity such as 500m.
                          x-kubernetes-preserve-unknown-fields: true
                          pattern: ^\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2}|[munkMGTPE]|[KMGTPE]i)?$
                          minimum: 0
                          maximum: 100000000000000
                          not:
                            enum:
                            - true
                            - false
                        memory:
                          description: Memory, in bytes or as a quantity such as 64Gi.
                          x-kubernetes-preserve-unknown-fields: true
                          pattern: ^\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2}|[munkMGTPE]|[KMGTPE]i)?$
                          minimum: 0
                          maximum: 100000000000000
                          not:
                            enum:
                            - true
                            - false
                        custom:
                          type: object
                          maxProperties: 16
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                            pattern: ^\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2}|[munkMGTPE]|[KMGTPE]i)?$
                            minimum: 0
                            maximum: 100000000000000
                            not:
                              enum:
                              - true
                              - false
                            anyOf:
                            - multipleOf: 1
                            - maximum: 1
                          description: 'Ray custom resources by name, including accelerators other than GPUs: NPU,
                            TPU or neuron_cores.'
                      description: What one worker needs; one CPU if left out.
                    segments:
                      type: array
                      maxItems: 8
                      items:
                        type: object
                        required:
                        - size
                        properties:
                          required:
                            type: string
                            pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                            maxLength: 32
                            description: The level at which the constraint must hold. With `preferred`, it is the
                              fallback.
                          preferred:
                            type: string
                            pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                            maxLength: 32
                            description: The level at which the constraint holds if it can.
                          size:
                            type: integer
                            minimum: 1
                            maximum: 262144
                            description: The ranks in a run. It divides the size of the next wider segment, and
                              `workers`.
                        x-kubernetes-validations:
                        - rule: has(self.required) || has(self.preferred)
                          message: set required, preferred or both
                        description: Each run of `size` consecutive ranks stays in one domain.
                      description: Runs of consecutive ranks that each stay in one domain.
                    topology:
                      type: object
                      properties:
                        required:
                          type: string
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          maxLength: 32
                          description: The level at which the constraint must hold. With `preferred`, it is the
                            fallback.
                        preferred:
                          type: string
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          maxLength: 32
                          description: The level at which the constraint holds if it can.
                      x-kubernetes-validations:
                      - rule: has(self.required) || has(self.preferred)
                        message: set required, preferred or both
                      description: Keeps each replica in one domain.
                    spread:
                      type: object
                      properties:
                        required:
                          type: string
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          maxLength: 32
                          description: The level at which the constraint must hold. With `preferred`, it is the
                            fallback.
                        preferred:
                          type: string
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          maxLength: 32
                          description: The level at which the constraint holds if it can.
                      x-kubernetes-validations:
                      - rule: has(self.required) || has(self.preferred)
                        message: set required, preferred or both
                      description: Keeps replicas apart. A required spread puts no two in one domain.
                    nodeSelector:
                      type: object
                      properties:
                        matchLabels:
                          type: object
                          maxProperties: 64
                          additionalProperties:
                            type: string
                            maxLength: 63
                          description: Labels that a node must have, with these values.
                        matchExpressions:
                          type: array
                          maxItems: 64
                          items:
                            type: object
                            required:
                            - key
                            - operator
                            properties:
                              key:
                                type: string
                                minLength: 1
                                maxLength: 317
                                description: The label to test.
                              operator:
                                type: string
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                description: How to test it.
                              values:
                                type: array
                                maxItems: 4096
                                items:
                                  type: string
                                  maxLength: 63
                                description: The values for In and NotIn.
                            x-kubernetes-validations:
                            - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values)
                                > 0)
                              message: In and NotIn need values; Exists and DoesNotExist take none
                            description: One test of a node's labels.
                          description: Tests that a node's labels must pass.
                      description: Limits the component to the Kubernetes nodes that match.
                    near:
                      type: object
                      required:
                      - component
                      properties:
                        required:
                          type: string
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          maxLength: 32
                          description: The level at which the constraint must hold. With `preferred`, it is the
                            fallback.
                        preferred:
                          type: string
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          maxLength: 32
                          description: The level at which the constraint holds if it can.
                        component:
                          type: string
                          pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                          maxLength: 63
                          description: The component whose workers are the peers. This component is shared out evenly
                            over them.
                      x-kubernetes-validations:
                      - rule: has(self.required) || has(self.preferred)
                        message: set required, preferred or both
                      description: Puts each worker close to a worker of another component.
                    perHostOf:
                      type: string
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      maxLength: 63
                      description: Runs one replica on each host that runs this other component.
                    pool:
                      type: string
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      maxLength: 63
                      description: The pool to take GPUs from, under the Manual strategy.
                    gpuRange:
                      maxLength: 16384
                      description: The pool's GPUs to fill, such as "0-3,8-11". Ranges that overlap time-share their
                        GPUs.
                      x-kubernetes-int-or-string: true
                      pattern: ^ *[0-9]{1,7} *(- *[0-9]{1,7} *)?(, *[0-9]{1,7} *(- *[0-9]{1,7} *)?)*$
                      minimum: 0
                      maximum: 9999999
                  x-kubernetes-validations:
                  - rule: '!has(self.segments) || self.segments.all(s, s.size < 1 || self.workers % s.size == 0)'
                    message: each segment's size must divide workers
                    fieldPath: .segments
                  - rule: '!has(self.segments) || self.segments.all(a, self.segments.all(b, a.size < 1 || a.size
                      > b.size || b.size % a.size == 0))'
                    message: each segment's size must divide the next wider one's
                    fieldPath: .segments
                  - rule: '!has(self.perHostOf) || self.replicas == 1 && !has(self.spread) && !has(self.near) &&
                      !has(self.gpuRange)'
                    message: a component with perHostOf takes no replicas, spread, near or gpuRange
                    fieldPath: .perHostOf
                  - rule: '!has(self.minReplicas) || self.minReplicas <= self.replicas'
                    message: minReplicas must not be more than replicas
                    fieldPath: .minReplicas
                  description: 'One part of the job: identical replicas, each of identical workers.'
                description: The parts of the job.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              repair:
                type: object
                properties:
                  replan:
                    type: boolean
                    description: Whether to rebuild a broken group elsewhere. If false, it waits for its hosts to
                      return.
                    default: true
                  gracePeriodSeconds:
                    type: integer
                    minimum: 0
                    maximum: 604800
                    description: How long a broken group may take to heal by itself before it is replanned.
                    default: 120
                  spareHostsPer:
                    type: object
                    maxProperties: 8
                    additionalProperties:
                      type: integer
                      minimum: 1
                      maximum: 262144
                    description: Running hosts to keep empty in each domain of a level that the plan uses, for repairs
                      with no wait.
                  evacuate:
                    type: boolean
                    description: Whether to move groups off a node that is at risk, and to hold off its drain until
                      they have moved.
                  noticeSeconds:
                    type: integer
                    minimum: 0
                    maximum: 86400
                    description: The longest that the driver gets to save its work before an evacuation moves a
                      group.
                    default: 300
                description: What happens when a group loses a host.
              scale:
                type: object
                required:
                - component
                properties:
                  component:
                    type: string
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    maxLength: 63
                    description: The component that is scaled.
                  replicas:
                    type: integer
                    minimum: 0
                    maximum: 262144
                    description: Overrides the component's `replicas`. The operator fills it in, since an autoscaler
                      must read it.
                description: What `kubectl scale` and a HorizontalPodAutoscaler change.
            x-kubernetes-validations:
            - rule: 'self.components.map(c, c.workers * (has(self.scale) && has(self.scale.replicas) && self.scale.component
                == c.name ? self.scale.replicas : c.replicas)).sum() <= 262144'
              message: a job has at most 262144 workers
              fieldPath: .components
            - rule: '!has(self.scale) || self.components.exists(c, c.name == self.scale.component && !has(c.perHostOf)
                && !has(c.gpuRange))'
              message: scale.component must name a component, one without perHostOf or gpuRange
              fieldPath: .scale.component
            - rule: '!has(self.scale) || !has(self.scale.replicas) || self.scale.replicas > 0 || self.components.exists(c,
                c.name != self.scale.component && !has(c.perHostOf)) && !self.components.exists(c, has(c.near) &&
                c.near.component == self.scale.component)'
              message: the job's only component, or one that another is near, cannot be scaled to 0
              fieldPath: .scale.replicas
            - rule: self.components.all(c, !has(c.near) || self.components.exists(o, o.name == c.near.component
                && o.name != c.name && !has(o.perHostOf)))
              message: near.component must name another component, one without perHostOf
              fieldPath: .components
            - rule: self.components.all(c, !has(c.perHostOf) || self.components.exists(o, o.name == c.perHostOf
                && o.name != c.name))
              message: perHostOf must name another component
              fieldPath: .components
            - rule: self.strategy == 'Manual' || self.components.all(c, !has(c.pool) && !has(c.gpuRange))
              message: pool and gpuRange need the Manual strategy
              fieldPath: .components
            - rule: '!has(self.pools) || size(self.pools) == 0 || self.components.all(c, !has(c.pool) || self.pools.exists(p,
                p.name == c.pool))'
              message: a component's pool must be one of spec.pools
              fieldPath: .components
            - rule: '!has(self.pools) || self.pools.all(p, self.strategy == ''Disaggregate'' ? p.name in [''train'',
                ''rollout''] : self.strategy != ''Colocate'' || p.name == ''main'')'
              message: the pools are train and rollout under Disaggregate, and main under Colocate
              fieldPath: .pools
            description: The job's components and their constraints.
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that was judged.
              conditions:
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - observedGeneration
                  - lastTransitionTime
                  properties:
                    type:
                      type: string
                      description: Ready, Degraded, AtRisk or Sized.
                    status:
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      description: Whether it holds.
                    reason:
                      type: string
                      description: Why, in one word.
                    message:
                      type: string
                      description: Why, in a sentence.
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that was judged.
                    lastTransitionTime:
                      type: string
                      description: When `status` last changed.
                  description: One aspect of the placement's state.
                description: Ready, Degraded and AtRisk, and Sized if a worker group is sized by the placement.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              cluster:
                type: string
                description: The RayCluster in use.
              plan:
                type: object
                required:
                - generation
                - revision
                - workers
                - gpus
                - groups
                - optimal
                properties:
                  generation:
                    type: integer
                    description: The generation of the spec that it was made for.
                  revision:
                    type: integer
                    description: Rises with each new plan, repairs included.
                  workers:
                    type: integer
                    description: The workers placed.
                  gpus:
                    type: integer
                    description: The GPUs reserved.
                  groups:
                    type: integer
                    description: The placement groups.
                  domains:
                    type: object
                    additionalProperties:
                      type: integer
                    description: The domains that the job spans at each level.
                  optimal:
                    type: boolean
                    description: Whether the plan was proved the best when it was made.
                  components:
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      - workers
                      properties:
                        name:
                          type: string
                          description: The component's name.
                        workers:
                          type: integer
                          description: Its workers, over all replicas.
                        domains:
                          type: object
                          additionalProperties:
                            type: integer
                          description: The domains that it spans at each level.
                      description: Where one component is.
                    description: Where each component is.
                description: A summary of the plan in force.
              replicas:
                type: integer
                description: 'The replicas that are placed and not broken: of the scaled component, or else of all
                  components.'
              wantedReplicas:
                type: integer
                description: The replicas that the spec asks for, counted in the same way.
              nodesAtRisk:
                type: integer
                description: The plan's nodes that may go soon. The condition AtRisk names them.
              selector:
                type: string
                description: The label selector of the cluster's worker pods, which a HorizontalPodAutoscaler asks
                  for.
            description: What the controller last saw.
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.scale.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector

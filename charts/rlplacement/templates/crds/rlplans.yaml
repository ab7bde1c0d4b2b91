{{- if .Values.crds.install }}
# Written by `make generate` from operator/rlplacement/api. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlplans.rlplacement.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: rlplacement.io
  scope: Namespaced
  names:
    kind: RLPlan
    listKind: RLPlanList
    plural: rlplans
    singular: rlplan
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Revision
      type: integer
      jsonPath: .spec.revision
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A stored plan or history, or a RayCluster's slots or notices. Only the operator writes it.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            description: Always rlplacement.io/v1alpha1.
            type: string
          kind:
            description: Always RLPlan.
            type: string
          metadata:
            type: object
          spec:
            description: The stored plan.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              format:
                description: The version of the format of `data`.
                type: integer
              revision:
                description: Rises with each new plan.
                type: integer
              data:
                description: The plan, compressed.
                type: string
{{- end }}

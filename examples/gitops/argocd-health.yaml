# Teaches Argo CD the health of an RLPlacement. docs/tasks/gitops.md has the table.
#   kubectl -n argocd patch configmap argocd-cm --patch-file argocd-health.yaml
data:
  resource.customizations.health.rlplacement.io_RLPlacement: |
    -- Argo CD leaves Lua's string library out, so this reads only statuses and reasons.
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, degraded = conditions.Ready, conditions.Degraded or {}

    local function health(verdict, heading, condition)
      return {status = verdict, message = heading .. ": " .. (condition.message or condition.reason)}
    end

    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting: the controller has not seen this spec yet"}
    end
    if ready.reason == "Released" then
      return health("Healthy", "Finished", ready)
    end

    -- Surplus replicas and spares come and go by design, so a job that has its minimum is healthy.
    if ready.status == "True" then
      local at_risk = conditions.AtRisk or {}
      if at_risk.status == "True" then
        return health("Healthy", "Ready, but at risk", at_risk)
      elseif degraded.status == "True" then
        return health("Healthy", "Ready, but incomplete", degraded)
      end
      return health("Healthy", "Ready", ready)
    end

    if degraded.reason == "GroupsBroken" then
      local broken = health("Degraded", "Broken", degraded)
      broken.message = broken.message .. "; " .. (ready.message or ready.reason)
      return broken
    end
    if ready.reason == "RayUnreachable" then
      return health("Unknown", "Ray is unreachable", ready)
    end
    -- The job still runs on its last plan, as a paused Deployment runs its old pods.
    if status.plan ~= nil and (ready.reason == "DoesNotFit" or ready.reason == "InvalidSpec") then
      return health("Suspended", "Edit refused", ready)
    end
    if ready.reason == "InvalidSpec" or ready.reason == "UnsupportedRay" or ready.reason == "UnreadablePlan" then
      return health("Degraded", "Cannot be placed", ready)
    end
    return health("Progressing", "Waiting", ready)

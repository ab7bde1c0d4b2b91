# The Grafana dashboard of templates/grafana-dashboard.yaml, which turns it into JSON.
# Every controller replica reports the same values, so each query joins them first.
uid: rlplacement-jobs
title: RL jobs
tags: [rlplacement]
schemaVersion: 39
time: {from: now-24h, to: now}
refresh: 1m
templating:
  list:
    - {name: datasource, label: Data source, type: datasource, query: prometheus}
    - name: namespace
      label: Namespace
      type: query
      datasource: &source {type: prometheus, uid: "${datasource}"}
      query: label_values(rlplacement_incidents_total, namespace)
      multi: true
      includeAll: true
      refresh: 2
    - name: placement
      label: Placement
      type: query
      datasource: *source
      query: label_values(rlplacement_incidents_total{namespace=~"$namespace"}, placement)
      multi: true
      includeAll: true
      refresh: 2
panels:
  - title: GPU time spent training
    description: Over each job's whole life.
    type: bargauge
    gridPos: {x: 0, "y": 0, w: 8, h: 8}
    datasource: *source
    fieldConfig: {defaults: {unit: percentunit, min: 0, max: 1, color: {mode: palette-classic-by-name}}}
    options: {orientation: horizontal, displayMode: basic}
    targets:
      - refId: A
        expr: max by (namespace, placement) (rlplacement_training_share{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}}"
        instant: true
  - title: Steps
    description: The last step, and the one that a restart would resume after.
    type: timeseries
    gridPos: {x: 8, "y": 0, w: 16, h: 8}
    datasource: *source
    fieldConfig: {defaults: {decimals: 0}}
    targets:
      - refId: A
        expr: max by (namespace, placement) (rlplacement_step{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}}"
      - refId: B
        expr: max by (namespace, placement) (rlplacement_checkpoint_step{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}} checkpoint"
  - title: Incidents
    description: Those of the time shown. Each is counted two minutes after its end.
    type: bargauge
    gridPos: {x: 0, "y": 8, w: 8, h: 8}
    datasource: *source
    fieldConfig: {defaults: {decimals: 0, min: 0, color: {mode: palette-classic-by-name}}}
    options: {orientation: horizontal, displayMode: basic}
    targets:
      - refId: A
        expr: >-
          sum by (cause) (increase(max by (namespace, placement, cause)
          (rlplacement_incidents_total{namespace=~"$namespace", placement=~"$placement"})[$__range:1m])) > 0
        legendFormat: "{{cause}}"
        instant: true
  - title: GPU time lost
    description: What those incidents cost.
    type: bargauge
    gridPos: {x: 8, "y": 8, w: 8, h: 8}
    datasource: *source
    fieldConfig: {defaults: {unit: s, min: 0, color: {mode: palette-classic-by-name}}}
    options: {orientation: horizontal, displayMode: basic}
    targets:
      - refId: A
        expr: >-
          sum by (cause) (increase(max by (namespace, placement, cause)
          (rlplacement_lost_gpu_seconds_total{namespace=~"$namespace", placement=~"$placement"})[$__range:1m])) > 0
        legendFormat: "{{cause}}"
        instant: true
  - title: Steps lost
    description: The finished steps that they undid.
    type: bargauge
    gridPos: {x: 16, "y": 8, w: 8, h: 8}
    datasource: *source
    fieldConfig: {defaults: {decimals: 0, min: 0, color: {mode: palette-classic-by-name}}}
    options: {orientation: horizontal, displayMode: basic}
    targets:
      - refId: A
        expr: >-
          sum by (cause) (increase(max by (namespace, placement, cause)
          (rlplacement_lost_steps_total{namespace=~"$namespace", placement=~"$placement"})[$__range:1m])) > 0
        legendFormat: "{{cause}}"
        instant: true
  - title: Ready
    description: 1 while the placement is Ready.
    type: timeseries
    gridPos: {x: 0, "y": 16, w: 8, h: 7}
    datasource: *source
    fieldConfig: {defaults: {decimals: 0, min: 0, max: 1}}
    targets:
      - refId: A
        expr: max by (namespace, placement) (rlplacement_ready{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}}"
  - title: Stalled
    description: 1 from when a job is found stalled until it trains again.
    type: timeseries
    gridPos: {x: 8, "y": 16, w: 8, h: 7}
    datasource: *source
    fieldConfig: {defaults: {decimals: 0, min: 0, max: 1}}
    targets:
      - refId: A
        expr: max by (namespace, placement) (rlplacement_stalled{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}}"
  - title: Spares, and nodes at risk
    description: The spare hosts that are held, and the plan's nodes that may go soon.
    type: timeseries
    gridPos: {x: 16, "y": 16, w: 8, h: 7}
    datasource: *source
    fieldConfig: {defaults: {decimals: 0, min: 0}}
    targets:
      - refId: A
        expr: max by (namespace, placement) (rlplacement_spare_hosts{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}} spares"
      - refId: B
        expr: max by (namespace, placement) (rlplacement_nodes_at_risk{namespace=~"$namespace", placement=~"$placement"})
        legendFormat: "{{namespace}}/{{placement}} at risk"

"""Keeps each placement's history. It only watches, and changes nothing that runs.

loop         fetches the launcher's report, takes a sample, and stores the history when that is worth a write
sample       is what Kubernetes and Ray show of one placement at one time
disruptions  finds the losses and moves between two samples
update       adds those and the report to the history, counts the GPU time, and settles incidents
metrics      reports the stored histories to Prometheus
"""

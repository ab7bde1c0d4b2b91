"""Decides which replicas a plan has, on top of a planner that places a fixed number of each.

surplus          the entry point: places what is needed, leaves spares, and adds as much surplus as fits
mending          repairs as much as it can, where `surplus` finds no way to repair everything
room             chooses the replicas that are given up to make room for more important ones
spares           chooses the hosts that stay empty
shortfall        says which surplus replicas and spares a plan lacks
numbering        plans one given set of replicas, whose numbers may have gaps
unusable_hosts   keeps that plan from putting new groups on hosts that take none
"""

from dataclasses import replace

from rlplacement.controller.health import assess_health
from rlplacement.topology.levels import DEFAULT_LEVELS, domains_of
from tests.clusters import component
from tests.snapshots import UID, groups_of, hosts, hosts_of, live, placement, reserved, snapshot


def slotted(*names):
    return tuple(live(name, pin=("slot-id", f"slot-{number}")) for number, name in enumerate(names))


def test_a_whole_reservation_is_handed_back_as_it_is():
    record = reserved()
    health = snapshot(record=record).health
    assert (health.broken, health.reservation is record.reservation) == ({}, True)


def test_the_damage_names_the_ranks_on_the_lost_host():
    wanted = placement(component("train", workers=8, gpu=1))
    health = snapshot(wanted, record=reserved(wanted, hosts("a1 a2")), on=hosts("a1")).health
    assert health.damage == "train replica 0 ranks 4-7 (group train-0: lost a2)"
    assert not health.missing


def test_a_slot_that_moved_within_its_rack_is_followed():
    health = snapshot(record=reserved(on=slotted("a1", "a2", "c1")), on=slotted("a1", "a3", "c1")).health
    assert (health.broken, hosts_of(health.reservation, "train-0")) == ({}, ["a1", "a3"])


def test_a_group_that_healed_into_another_rack_is_broken_and_stays_so():
    record, moved = reserved(on=slotted("a1", "a2", "c1")), slotted("a1", "b1", "c1")
    health = snapshot(record=record, on=moved).health
    assert list(health.broken) == ["train-0"]
    assert (
        snapshot(record=replace(record, reservation=health.reservation), on=moved).health.broken
        == health.broken
    )


def test_a_lost_host_never_shares_its_name_with_one_that_moved_to_its_node():
    record = reserved(on=slotted("a1", "a2", "c1"))
    plan = snapshot(record=record, on=slotted("c1", "a2")).health.reservation.plan
    assert len({host.name for host in plan.hosts}) == 3


def test_an_installation_that_loses_a_level_breaks_no_group():
    held = reserved().reservation
    flat = tuple(replace(host, domains=("z",)) for host in hosts())
    health = assess_health(UID, held, groups_of(held, hosts()), flat, DEFAULT_LEVELS[:1])
    assert (health.broken, health.reservation.plan.levels) == ({}, ("zone",))


def test_under_ray_default_a_buffer_without_its_host_is_broken():
    wanted = placement(component("buffer", cpu=1), spec={"strategy": "RayDefault"})
    assert list(snapshot(wanted, record=reserved(wanted, hosts("a1")), on=hosts("b1")).health.broken) == [
        "buffer"
    ]


def test_a_selector_breaks_a_group_that_healed_onto_another_node_and_no_other():
    def labelled(names, fast):
        return tuple(
            replace(each, labels={"os": "linux"} | ({"network": "fast"} if each.name in fast else {}))
            for each in slotted(*names.split())
        )

    wanted = placement(
        component("train", workers=8, gpu=1, nodeSelector={"matchLabels": {"network": "fast"}})
    )
    record = reserved(wanted, labelled("a1 a2", fast="a1 a2"))
    assert snapshot(wanted, record=record, on=labelled("a1 a2", fast="")).health.broken == {}
    assert snapshot(wanted, record=record, on=labelled("a1 a3", fast="a3")).health.broken == {}

    moved = labelled("a1 a3", fast="a1")
    health = snapshot(wanted, record=record, on=moved).health
    assert health.broken == {"train-0": "node a3 does not match the nodeSelector of train"}
    stored = replace(record, reservation=health.reservation)
    assert snapshot(wanted, record=stored, on=moved).health.broken == health.broken


def test_a_plan_that_took_the_superpods_of_two_fabrics_for_one_block_stays():
    def on_fabrics(*, known):
        found = []
        for host in hosts("a1 b1"):
            labels = {"backend.coreweave.cloud/superpod": "1", "backend.coreweave.cloud/fabric": host.name}
            read = labels if known else {"backend.coreweave.cloud/superpod": "1"}
            found.append(replace(host, labels=labels, domains=domains_of(read, DEFAULT_LEVELS)))
        return tuple(found)

    wanted = placement(component("train", workers=2, gpu=4, topology={"required": "block"}))
    record = reserved(wanted, on_fabrics(known=False))
    for _ in range(2):
        health = snapshot(wanted, record=record, on=on_fabrics(known=True)).health
        assert health.broken == {}
        record = replace(record, reservation=health.reservation)

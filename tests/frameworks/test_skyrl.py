import pytest
import yaml

from tests.paths import ROOT

EXAMPLE = yaml.safe_load((ROOT / "examples/frameworks/skyrl.yaml").read_text())["spec"]
TRAIN, ROLLOUT = EXAMPLE["components"]


def overrides(*, nodes=2, engines=2, tensor=1, **placement):
    sizes = {f"{model}_num_nodes": nodes for model in ("policy", "ref", "critic")}
    sizes |= {f"{model}_num_gpus_per_node": 2 for model in ("policy", "ref", "critic")}
    engine = {"num_engines": engines, "tensor_parallel_size": tensor}
    return [
        *(f"trainer.placement.{key}={value}" for key, value in (sizes | placement).items()),
        *(f"generator.inference_engine.{key}={value}" for key, value in engine.items()),
    ]


def run(lab, *jobs):
    return lab.run(f"from tests.frameworks.skyrl_job import main; main({jobs!r})", timeout=800)


def test_the_policy_the_reference_and_each_engine_are_on_the_plan(lab):
    good, bad = run(
        lab, (EXAMPLE, overrides(colocate_all=False)), (EXAMPLE, overrides(colocate_all=False, engines=3))
    )
    train, rollout = good["planned"]["train"], good["planned"]["rollout"]
    assert train != sorted(train), "SkyRL's own order must differ from the plan's"
    assert good["seen"] == {"policy": train, "ref": train, "rollout": rollout}
    assert "ask for 3 GPUs, and rollout has 2: give it `replicas: 3, workers: 1`" in bad["error"]


@pytest.mark.long
def test_colocated_models_and_models_on_gpus_of_their_own(lab):
    critic = ["trainer.critic.model.path=critic"]
    colocated = {"strategy": "Colocate", "components": [TRAIN, ROLLOUT | {"workers": 2}]}
    one = {"resources": {"gpu": 1, "cpu": 1}}
    apart = {"components": [{"name": name, **one} for name in ("train", "ref", "critic", "rollout")]}
    single = {f"{model}_num_gpus_per_node": 1 for model in ("policy", "ref", "critic")}
    shared, own = run(
        lab,
        (colocated, overrides(tensor=2) + critic),
        (
            apart,
            overrides(nodes=1, engines=1, colocate_all=False, colocate_policy_ref=False, **single) + critic,
        ),
    )
    assert shared["seen"] == dict.fromkeys(("policy", "ref", "critic", "rollout"), shared["planned"]["train"])
    own["planned"]["policy"] = own["planned"].pop("train")
    assert own["seen"] == own["planned"]

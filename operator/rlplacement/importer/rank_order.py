"""The runs of consecutive ranks that hold each parallel group, for each way of numbering ranks."""

from dataclasses import replace

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer.needs import Size
from rlplacement.importer.setting import Setting


def megatron(
    sizes: Setting, gpus: Size, *, pipeline_before_data: bool = False, inherits: Setting | None = None
) -> list[Size]:
    """Megatron counts tensor ranks fastest, then context, data and pipeline ranks.

    It numbers the same GPUs a second time for the expert layers: expert-tensor, expert, data, pipeline.
    So an expert group does not include the context size, and a pipeline's ranks lie far apart.
    The expert-tensor size is the tensor size, unless `sizes` or `inherits` has one.
    """
    tensor = Size.read(sizes["tensor_model_parallel_size"], 1)
    context = Size.read(sizes["context_parallel_size"], 1)
    pipeline = Size.read(sizes["pipeline_model_parallel_size"], 1)
    expert = Size.read(sizes["expert_model_parallel_size"], 1)
    # Some versions of verl spell null as None.
    setting = (sizes.over(inherits) if inherits else sizes)["expert_tensor_parallel_size"]
    expert_tensor = tensor if setting.value in (None, "None") else Size.read(setting)
    dense = mesh(tensor=tensor, context=context)
    experts = mesh(expert_tensor=expert_tensor, expert=expert) if expert.count > 1 else []
    if pipeline.count == 1:
        return [*dense, *experts]
    stage = (gpus // pipeline).called("a pipeline stage")
    if dense and stage.count % dense[-1].count:
        raise InvalidSpec(dense[-1].origin, f"does not divide {stage.origin}")
    if pipeline_before_data:
        return [*dense, *experts, (tensor * context * pipeline).called("a pipeline")]
    if experts and stage.count % experts[-1].count:
        problem = f"Megatron will refuse {experts[-1].origin}, as it does not divide {stage.origin}"
        stage = replace(stage, warning=problem)
    return [*dense, *experts, stage]


def mesh(**dimensions: Size) -> list[Size]:
    """A device mesh, given from the dimension whose ranks count fastest. A group spans those before it."""
    groups = []
    span = None
    for name, size in dimensions.items():
        if size.count > 1:
            span = span * size if span else size
            article = "an" if name[0] in "aeiou" else "a"
            groups.append(span.called(f"{article} {name.replace('_', '-')} group"))
    return groups

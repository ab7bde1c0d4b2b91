"""The runs of consecutive ranks that hold each parallel group, for each way of numbering ranks."""

from rlplacement.frameworks.configs.needs import Size
from rlplacement.frameworks.configs.setting import Setting


def megatron(sizes: Setting, gpus: Size, *, pipeline_before_data: bool = False) -> list[Size]:
    """Megatron counts tensor ranks fastest, then context, data and pipeline ranks.

    It numbers the same GPUs a second time for the expert layers: expert-tensor, expert, data, pipeline.
    So an expert group does not include the context size, and a pipeline's ranks lie far apart.
    """
    tensor = Size.read(sizes["tensor_model_parallel_size"], 1)
    context = Size.read(sizes["context_parallel_size"], 1)
    pipeline = Size.read(sizes["pipeline_model_parallel_size"], 1)
    expert = Size.read(sizes["expert_model_parallel_size"], 1)
    # Some versions of verl spell null as None.
    setting = sizes["expert_tensor_parallel_size"]
    expert_tensor = tensor if setting.value in (None, "None") else Size.read(setting)
    groups = mesh(tensor=tensor, context=context)
    if expert.count > 1:
        groups += mesh(expert_tensor=expert_tensor, expert=expert)
    if pipeline.count > 1 and pipeline_before_data:
        groups.append((tensor * context * pipeline).called("a pipeline"))
    elif pipeline.count > 1:
        stage = gpus // pipeline
        # Megatron refuses a stage that does not hold whole groups, and so does this division.
        for group in groups:
            stage.called("a pipeline stage") // group
        groups.append(stage.called("a pipeline stage"))
    return groups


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

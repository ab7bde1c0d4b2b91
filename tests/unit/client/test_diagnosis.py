import pytest

from rlplacement.client.diagnosis import Fault, fault_in, raised_by


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("torch.AcceleratorError: CUDA error: device-side assert triggered", Fault.DEVICE),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Fault.DEVICE),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", Fault.DEVICE),
        ("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", Fault.DEVICE),
        ("RuntimeError: HIP error: an illegal memory access was encountered", Fault.DEVICE),
        ("torch.distributed.DistBackendError: NCCL communicator was aborted on rank 3.", Fault.COLLECTIVE),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer", Fault.COLLECTIVE),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", Fault.GPU_MEMORY),
        ("RuntimeError: Expected all tensors to be on the same device, but found cuda:0 and cpu!", None),
        ("ValueError: CUDA graphs need a fixed batch size", None),
        ("    assert ok, 'no CUDA error is expected here'\nAssertionError", None),
    ],
)
def test_an_error_is_told_by_its_text(line, fault):
    assert fault_in(f'ray::NCCLRank.train() (pid=7)\n  File "train.py", line 1, in train\n{line}') is fault


def test_the_innermost_of_our_actors_has_raised_an_error():
    error = "\n".join(
        f"ray::Actor.call() (pid=7, actor_id={each}, repr=<Actor>)" for each in ("a1", "b2", "c3")
    )
    assert (raised_by(error, {"a1", "b2"}), raised_by(error, {"d4"})) == ("b2", None)

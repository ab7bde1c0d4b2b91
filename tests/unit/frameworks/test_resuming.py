"""Which storage is a pod's own, judged from mount tables in the form that Linux gives a container."""

from pathlib import PurePosixPath

import pytest

from rlplacement.frameworks.adapters.resuming import pod_disk

ROOT, EMPTY_DIR, MEMORY = "the container's own file system", "an emptyDir volume", "a volume in memory"
POD = "pods/4f0c"


def mount(point, kind="ext4", source="/"):
    return f"71 60 8:1 {source} {point} rw,relatime shared:3 - {kind} /dev/sda1 rw"


OVERLAY, NFS = mount("/", "overlay"), mount("/data", "nfs4")
SCRATCH = f"/var/lib/kubelet/{POD}/volumes/kubernetes.io~empty-dir/scratch"


@pytest.mark.parametrize(
    ("path", "mounts", "disk"),
    [
        ("/root/checkpoints", [OVERLAY, NFS], ROOT),
        ("/root/checkpoints", [mount("/", "btrfs")], ROOT),
        ("/root/checkpoints", [NFS], ROOT),
        ("/data", [OVERLAY, NFS], None),
        ("/data/a/b", [NFS, OVERLAY], None),
        ("/data-2/a", [OVERLAY, NFS], ROOT),
        ("/my data/a", [OVERLAY, mount(r"/my\040data", "lustre")], None),
        ("/data/a", [OVERLAY, mount("/data", source=SCRATCH)], EMPTY_DIR),
        # The kubelet's folder is a disk of its own, and the mount has a subPath.
        (
            "/data/a",
            [OVERLAY, mount("/data", "xfs", f"/{POD}/volumes/kubernetes.io~empty-dir/x/y")],
            EMPTY_DIR,
        ),
        ("/dev/shm/a", [OVERLAY, mount("/dev/shm", "tmpfs")], MEMORY),
        ("/data/tmp/a", [OVERLAY, NFS, mount("/data/tmp", source=SCRATCH)], EMPTY_DIR),
        (
            "/data/kept/a",
            [OVERLAY, mount("/data", source=SCRATCH), mount("/data/kept", "fuse.gcsfuse")],
            None,
        ),
        ("/data/a", [OVERLAY, NFS, mount("/data", "tmpfs")], MEMORY),
        ("/data/a", [OVERLAY, mount("/data", "tmpfs"), NFS], None),
    ],
)
def test_the_mount_that_holds_the_path_decides(path, mounts, disk):
    assert pod_disk(PurePosixPath(path), "\n".join(mounts)) == disk

"""Run a command in a network namespace with no route out: `python -m tests.isolated CMD...`.

Ray's defaults reach for public and cloud metadata addresses, so every test that starts Ray runs in here.
The command also gets a process namespace: whatever it leaves running ends with it.
Standard library only, and no external programs, since any interpreter on any Linux may run this.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

INTERFACE = "lab0"
ADDRESSES = tuple(f"10.200.0.{host}" for host in range(1, 101))
# Holds the path of the network namespace that was left, for `online`.
OUTER_NETWORK = "RLPLACEMENT_TEST_OUTER_NETWORK"

NEW_MOUNTS, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
MS_REC, MS_SLAVE, PR_SET_PDEATHSIG, IFF_UP = 0x4000, 0x80000, 1, 1
SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK, SIOCBRADDBR = 0x8914, 0x8916, 0x891C, 0x89A0


def libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")


def has_default_route():
    ipv4 = [row.split() for row in Path("/proc/net/route").read_text().splitlines()[1:]]
    table6 = Path("/proc/net/ipv6_route")
    ipv6 = [row.split() for row in table6.read_text().splitlines()] if table6.exists() else []
    # The kernel always lists an IPv6 default on lo; that one rejects.
    return any(row[7] == "00000000" for row in ipv4) or any(r[1] == "00" and r[9] != "lo" for r in ipv6)


def online(command):
    """Return `command` so that it runs where the package registries can be reached. For installs only."""
    outer = os.environ.get(OUTER_NETWORK)
    return ["nsenter", f"--net={outer}", *command] if outer else list(command)


def _unshare():
    uid, gid = os.geteuid(), os.getegid()
    libc("unshare", NEW_NETWORK | NEW_PIDS | NEW_MOUNTS | (NEW_USERS if uid else 0))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")


def _configure_network():
    def request(name, payload):
        return struct.pack("16s24s", name.encode(), payload)

    def address(text):
        return struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(text))

    with socket.socket() as control:
        # An empty bridge, because not every kernel has dummy interfaces.
        fcntl.ioctl(control, SIOCBRADDBR, request(INTERFACE, b""))
        for name in ("lo", INTERFACE):
            fcntl.ioctl(control, SIOCSIFFLAGS, request(name, struct.pack("H", IFF_UP)))
        for index, ip in enumerate(ADDRESSES):
            alias = f"{INTERFACE}:{index}" if index else INTERFACE
            fcntl.ioctl(control, SIOCSIFADDR, request(alias, address(ip)))
            fcntl.ioctl(control, SIOCSIFNETMASK, request(alias, address("255.255.255.255")))


def _exit_code(status):
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _act_as_init(command, outer):
    libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    libc("mount", None, b"/", None, MS_REC | MS_SLAVE, None)
    libc("mount", b"proc", b"/proc", b"proc", 0, None)
    # Ray 2.61 wants a token by default, also of a driver. Nobody else can reach this network.
    env = {"RAY_AUTH_MODE": "disabled", **os.environ, OUTER_NETWORK: f"/proc/1/fd/{outer}"}
    try:
        child = subprocess.Popen(command, env=env)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while True:
        pid, status = os.wait()
        if pid == child.pid:
            return _exit_code(status)


def run(command):
    """Run `command` in fresh namespaces and return its exit code. Call it last: the caller moves in too."""
    outer = os.open(os.environ.get(OUTER_NETWORK, "/proc/self/ns/net"), os.O_RDONLY)
    try:
        _unshare()
        _configure_network()
    except OSError as error:
        sys.exit(f"cannot make a network namespace ({error}): run as root, or allow user namespaces")
    # Ctrl-C reaches the command through the terminal; wait for it to finish up.
    signal.signal(signal.SIGINT, lambda *_: None)
    init = os.fork()
    if init == 0:
        os._exit(_act_as_init(command, outer))
    return _exit_code(os.waitpid(init, 0)[1])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m tests.isolated CMD...")
    sys.exit(run(sys.argv[1:]))

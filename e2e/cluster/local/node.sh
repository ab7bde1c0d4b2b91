#!/bin/bash
# Boots one node, inside the namespaces that nodes.py made for it.
set -euo pipefail
hostname "$NODE"

# A view of /sys that shows this node's network and cgroups, and a disk of its own.
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for controller in $CONTROLLERS; do
  mkdir "/sys/fs/cgroup/$controller"
  mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
done
mount -t tmpfs tmpfs /run
mount --bind "$NODE_HOME/lib" /var/lib
mount --bind "$NODE_HOME/log" /var/log

# kubelet insists on these values, which are machine-wide. It gets private files that hold them.
pretend() {
  echo "$2" >"/run/${1##*/}"
  mount --bind "/run/${1##*/}" "/proc/sys/$1"
}
pretend vm/overcommit_memory 1
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
mount --make-rshared /

until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
ip link set lo up
ip address add "$NODE_IP/24" dev eth0
sed 's/^/route add /' <<<"$NODE_ROUTES" | ip -batch -
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

containerd --config "$NODE_HOME/containerd.toml" --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
kube-proxy --kubeconfig "$PROXY_KUBECONFIG" --cluster-cidr "$PODS" --conntrack-max-per-core 0 \
  --oom-score-adj 0 --iptables-sync-period 5m &
kubelet --config "$NODE_HOME/kubelet.json" --kubeconfig "$NODE_KUBECONFIG" --node-ip "$NODE_IP" \
  --housekeeping-interval 60s &
wait

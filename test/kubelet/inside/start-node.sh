#!/bin/bash
# Turns a plain guest into a node: disks, network, containerd and kubelet, which gets the arguments.
set -euo pipefail
[ -d /share/.guest ] || { echo "this script is for the test guest only" >&2; exit 1; }
# A node that is to have NRI gets a newer containerd.
export PATH=/containerd/bin:/programs/bin:$PATH

mount --make-rshared /
mkfs.ext4 -q -E lazy_itable_init=1,lazy_journal_init=1 /dev/vda
mount -o noinit_itable /dev/vda /var/lib
mkfs.xfs -q /dev/vdb
mkdir -p /data /etc/cni/net.d
mount -o prjquota /dev/vdb /data

busybox ip link set eth0 up
busybox ip addr add 10.0.2.15/24 dev eth0
busybox ip route add default via 10.0.2.2
: > /etc/resolv.conf
tr -d - < /proc/sys/kernel/random/uuid > /etc/machine-id
# Pods use the node's network, but containerd reports ready only with some CNI configuration.
echo '{"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}' > /etc/cni/net.d/none.conflist

cat > /etc/containerd.toml <<'TOML'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
disable_apparmor = true
enable_selinux = true
TOML
# An emulated plugin on a busy host cannot keep to the usual two seconds.
[ ! -d /containerd ] || cat >> /etc/containerd.toml <<'TOML'
[plugins."io.containerd.nri.v1.nri"]
disable = false
plugin_registration_timeout = "60s"
plugin_request_timeout = "20s"
TOML

cat > /etc/kubelet.yaml <<'YAML'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
address: 127.0.0.1
readOnlyPort: 10255
authentication: { webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
makeIPTablesUtilChains: false
volumeStatsAggPeriod: 10s
YAML

mkdir -p /opt/volready/dist
cp /share/cli.cjs /opt/volready/dist/
ln -s /volready/{build,prebuilds,package.json} /opt/volready/

containerd -c /etc/containerd.toml &> /var/log/containerd.log &
echo $! > /run/containerd.pid
until [ -S /run/containerd/containerd.sock ]; do sleep 0.5; done
ctr -n k8s.io images import /programs/image.tar
kubelet --config /etc/kubelet.yaml --kubeconfig /share/kubeconfig --node-ip 10.0.2.15 -v 2 "$@" &> /var/log/kubelet.log &

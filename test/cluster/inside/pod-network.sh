#!/bin/bash
# Gives pods a network of their own, inside QEMU's. The node answers ARP for them, so nothing needs NAT.
set -euo pipefail
[ -d /share/.guest ] || { echo "this script is for the test guest only" >&2; exit 1; }

modprobe veth
echo 1 > /proc/sys/net/ipv4/conf/eth0/proxy_arp
mkdir -p /opt/cni/bin
cp /programs/cni/* /opt/cni/bin/
cat > /etc/cni/net.d/00-pods.conflist <<'JSON'
{ "cniVersion": "0.3.1", "name": "pods", "plugins": [{
  "type": "ptp",
  "ipam": { "type": "host-local", "subnet": "10.0.2.128/25", "routes": [{ "dst": "0.0.0.0/0" }] } }] }
JSON

#!/bin/bash
# Fills the current directory with bin/ (Kubernetes, etcd and containerd) and image.tar. Installs nothing.
set -euo pipefail
mkdir bin

micromamba create -qy -p "$PWD/conda" -c conda-forge kubernetes-{node,server}=1.34 etcd
cp conda/bin/{etcd,kube-apiserver,kubelet} bin/

apt-get download -qq containerd
dpkg-deb -x containerd_*.deb debian
cp debian/usr/bin/{containerd,containerd-shim-runc-v2,ctr} bin/

# One busybox image, in the format of `docker save`, serves as the sandbox and as every workload.
mkdir -p layer/bin image
cp "$(command -v busybox)" layer/bin/
for applet in $(busybox --list); do [ -e "layer/bin/$applet" ] || ln -s busybox "layer/bin/$applet"; done
tar -C layer --owner 0 --group 0 --mode a+rX -cf image/layer.tar .
cat > image/config.json <<JSON
{ "architecture": "amd64", "os": "linux",
  "config": { "Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"] },
  "rootfs": { "type": "layers", "diff_ids": ["sha256:$(sha256sum < image/layer.tar | cut -c -64)"] } }
JSON
echo '[{ "Config": "config.json", "RepoTags": ["localhost/busybox:test"], "Layers": ["layer.tar"] }]' \
  > image/manifest.json
tar -C image -cf image.tar manifest.json config.json layer.tar

rm -r conda debian containerd_*.deb layer image

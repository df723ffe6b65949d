#!/bin/bash
# Fills the current directory with bin/ (Kubernetes, etcd and containerd), cni/ and image.tar. Installs nothing.
set -euo pipefail
mkdir bin cni

micromamba create -qy -p "$PWD/conda" -c conda-forge kubernetes-{client,node,server}=1.34 etcd
cp conda/bin/{etcd,kube-apiserver,kube-controller-manager,kube-scheduler,kubectl,kubelet} bin/

apt-get download -qq containerd containernetworking-plugins
for package in ./*.deb; do dpkg-deb -x "$package" debian; done
cp debian/usr/lib/cni/{host-local,loopback,ptp} cni/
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

rm -r conda debian ./*.deb layer image

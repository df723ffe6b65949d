#!/bin/bash
# Makes root.img in the current directory: Debian 12 with systemd and SELinux enforcing. Needs root.
# Like a worker node, it has no compiler and no Node.
set -euo pipefail
inside=$(dirname "$0")/../inside

mmdebstrap --quiet --mode=root --variant=essential \
  --include=systemd,systemd-sysv,selinux-policy-default,policycoreutils,attr,curl,e2fsprogs,libstdc++6,mount,rpm,xfsprogs \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  bookworm root

sed -i 's/^SELINUX=.*/SELINUX=enforcing/' root/etc/selinux/config
cp "$inside/container.cil" root/root/
chroot root semodule --noreload --install /root/container.cil
rm -f root/.autorelabel

systemd_id=$(tr -d - < /proc/sys/kernel/random/uuid)
echo "$systemd_id" > root/etc/machine-id
cp "$inside/agent.service" root/etc/systemd/system/
chroot root systemctl --quiet enable agent.service
mkdir root/{share,volready,host-node}

policy=root/etc/selinux/default
setfiles -F -r root -c "$policy"/policy/policy.* "$policy/contexts/files/file_contexts" root
mkfs.ext4 -q -d root root.img 2G
rm -rf --one-file-system root

#!/bin/bash
# Runs in the guest. Serves /export on loopback: `open` trusts root, and `squashed` does not.
set -euo pipefail
tool() { LD_LIBRARY_PATH=/nfs/usr/lib/x86_64-linux-gnu:/nfs/lib/x86_64-linux-gnu PATH=/nfs/sbin:/nfs/usr/sbin "$@"; }
offer() { tool exportfs -i -o "rw,no_subtree_check,$2" "127.0.0.1:$1"; }

cp /nfs/etc/{netconfig,protocols,rpc,services} /etc/
echo '_rpc:x:99:99::/:/bin/false' >> /etc/passwd
mkdir -p /export /run/rpcbind /var/lib/nfs/v4recovery
touch /var/lib/nfs/{etab,rmtab}
mount -t nfsd nfsd /proc/fs/nfsd

# Version 4 sees paths from the export with fsid=0, and applies the options of one below only at a mount point.
mount -t tmpfs -o mode=755 top /export
mkdir /export/{open,squashed}
for disk in open:vda squashed:vdb; do
  mkfs.ext4 -q -i 4096 "/dev/${disk#*:}"
  mount -o noinit_itable "/dev/${disk#*:}" "/export/${disk%:*}"
done

tool rpcbind
offer /export fsid=0,no_root_squash
offer /export/open fsid=1,no_root_squash
offer /export/squashed fsid=2,root_squash
tool rpc.mountd
tool rpc.nfsd --grace-time 10 --lease-time 90 32
echo Y > /proc/fs/nfsd/v4_end_grace

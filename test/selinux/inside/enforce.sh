#!/bin/bash
# Makes a plain guest enforce the test policy, and names each volume's disk after its serial number.
set -euo pipefail
[ -d /share/.guest ] || { echo "this script is for the test guest only" >&2; exit 1; }

mount -t selinuxfs selinuxfs /sys/fs/selinux
dd if=/policy/policy of=/sys/fs/selinux/load bs=16M iflag=fullblock status=none
echo 1 > /sys/fs/selinux/enforce

# The container runtime takes its types from these files.
mkdir -p /etc/selinux/test/contexts
printf '%s\n' SELINUX=enforcing SELINUXTYPE=test > /etc/selinux/config
printf '%s\n' 'process = "system_u:system_r:container_t:s0"' 'file = "system_u:object_r:container_file_t:s0"' \
  > /etc/selinux/test/contexts/lxc_contexts

mkdir /dev/disk
for disk in /sys/block/vd*; do
  serial=$(< "$disk/serial")
  [ -z "$serial" ] || ln -s "../${disk##*/}" "/dev/disk/$serial"
done

# Counts each read and write of a label, by the name of the file. 40 is where a dentry keeps its name.
mount -t tracefs tracefs /sys/kernel/tracing
for call in getxattr setxattr; do
  # shellcheck disable=SC2016 # The kernel expands these.
  echo "p:labels/$call vfs_$call" 'file=+0(+40($arg2)):string name=+0($arg3):string' \
    >> /sys/kernel/tracing/kprobe_events
done

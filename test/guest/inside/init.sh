#!/bin/busybox sh
# The guest's first process. It hands over to systemd when the kernel line names a `root_disk`;
# otherwise it makes a root in memory around the host's /usr.
set -e
/bin/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
for module in $(cat /modules/order); do insmod "/modules/$module"; done

if [ -n "$root_disk" ]; then
  mount -t ext4 "$root_disk" /root
  umount /proc
  exec switch_root /root /lib/systemd/systemd
fi

# Container runtimes cannot pivot out of an initramfs, so the root is a tmpfs.
mount -t tmpfs -o mode=755,size=75% root /root
cd /root
mkdir -p busybox dev etc home mnt opt proc root run share srv sys usr var/lib var/log
mkdir -m 1777 tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
ln -s ../run var/run
ln -s ../proc/self/mounts etc/mtab
printf '%s\n' root:x:0:0::/root:/bin/bash nobody:x:65534:65534::/:/bin/false > etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: > etc/group
echo '127.0.0.1 localhost guest' > etc/hosts
hostname guest
ip link set lo up

# Last on the PATH, for what the host reaches through /etc/alternatives, such as awk.
cp /bin/busybox busybox/
chroot . /busybox/busybox --install -s /busybox

transport=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$transport,ro,cache=loose" usr usr
mount -t 9p -o "$transport" share share
mount -t sysfs sys sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 run run
mount --move /proc proc
mount --move /dev dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs shm dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
exec switch_root /root /bin/bash /share/.guest/agent.sh

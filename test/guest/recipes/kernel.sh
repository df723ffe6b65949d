#!/bin/bash
# Fills the current directory with Debian's kernel, unpacked and never installed. Needs no root.
# Makes: vmlinux, initrd, and kernel/lib/modules for the guest's modprobe.
set -euo pipefail
inside=$(dirname "$0")/../inside

package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
apt-get download -qq "$package"
mkdir kernel
unused=(sound drivers/{gpu,iio,infiniband,media,net/ethernet,net/wireless,scsi,staging,usb})
dpkg-deb --fsys-tarfile ./*.deb | tar -x -C kernel "${unused[@]/#/--exclude=*/kernel/}"
rm ./*.deb
version=$(ls kernel/lib/modules)
depmod -b kernel "$version"

# Unpacked here once, because an emulated CPU needs seconds for it at every boot.
packed=kernel/boot/vmlinuz-$version
offset=$(LC_ALL=C grep -aobP -m1 '\xfd7zXZ\x00' "$packed" | awk -F: 'NR == 1 {print $1}')
xz -dc --single-stream < <(tail -c "+$((offset + 1))" "$packed") > vmlinux

mkdir -p initramfs/{bin,dev,modules,proc,root}
cp "$(command -v busybox)" initramfs/bin/
install -m 755 "$inside/init.sh" initramfs/init
# crc32c_generic is first, since ext4 and XFS ask for it only when they mount.
# Its Intel twin would refuse the emulated CPU.
modprobe -d kernel -S "$version" --show-depends -a \
  crc32c_generic virtio_pci virtio_blk virtio_console virtio-rng 9pnet_virtio 9p ext4 xfs quota_v2 fuse overlay loop |
  awk '$1 == "insmod" && !/crc32c-intel/ && !seen[$2]++ {print $2}' |
  while read -r module; do
    cp "$module" initramfs/modules/
    basename "$module" >> initramfs/modules/order
  done
(cd initramfs && find . | cpio --quiet -o -H newc -R 0:0) > initrd
rm -r initramfs

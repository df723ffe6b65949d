"""Replaces the mount at a path by one that swaps groups 2000 and 3000. Debian 12's mount cannot."""
import ctypes
import os
import struct
import subprocess
import sys

libc = ctypes.CDLL(None, use_errno=True)
OPEN_TREE, MOVE_MOUNT, MOUNT_SETATTR, AT_FDCWD = 428, 429, 442, -100


def call(*arguments):
    result = libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"system call {arguments[0]}")
    return result


holder = subprocess.Popen(["unshare", "--user", "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
holder.stdout.readline()
for name, text in [("uid_map", "0 0 65536"), ("gid_map", "0 0 2000\n2000 3000 1\n3000 2000 1")]:
    with open(f"/proc/{holder.pid}/{name}", "w") as file:
        file.write(text)
namespace = os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
holder.communicate()

path = os.fsencode(sys.argv[1])
clone = call(OPEN_TREE, AT_FDCWD, path, 1)
call(MOUNT_SETATTR, clone, b"", 0x1000, struct.pack("4Q", 0x100000, 0, 0, namespace), 32)
subprocess.run(["umount", "--lazy", path], check=True)
call(MOVE_MOUNT, clone, b"", AT_FDCWD, path, 4)

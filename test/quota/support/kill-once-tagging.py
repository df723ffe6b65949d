"""Usage: kill-once-tagging.py DIRECTORY PID. Kills the process as soon as one of a sample of files has a project ID."""
import fcntl
import os
import signal
import struct
import sys
import time

FS_IOC_FSGETXATTR = 0x801C581F
directory, pid = sys.argv[1:]
sample = [os.open(os.path.join(directory, name), os.O_RDONLY) for name in os.listdir(directory)[::100]]
print("watching", flush=True)

while not any(struct.unpack("5I8x", fcntl.ioctl(fd, FS_IOC_FSGETXATTR, bytes(28)))[3] for fd in sample):
    time.sleep(0.005)
os.kill(int(pid), signal.SIGKILL)

"""Takes project IDs as kubelet does, flaw included: it does not look at a file again once it has the lock.

Usage: kubelet-allocator.py PROJECTS PROJID FIRST_ID STOP_FILE. Prints each ID that it takes.
"""
import fcntl
import os
import sys
import time

projects_path, projid_path, first_id, stop_file = sys.argv[1:]


def replace(path, text):
    with open(path + ".kubelet", "w") as file:
        file.write(text)
    os.rename(path + ".kubelet", path)


while not os.path.exists(stop_file):
    with open(projects_path) as projects, open(projid_path) as projid:
        fcntl.flock(projects, fcntl.LOCK_EX)
        fcntl.flock(projid, fcntl.LOCK_EX)
        paths, names = projects.read(), projid.read()
        used = {line.split(":")[0] for line in paths.splitlines()}
        used |= {line.split(":")[-1] for line in names.splitlines()}
        taken = int(first_id)
        while str(taken) in used:
            taken += 1
        replace(projid_path, f"{names}volume{taken}:{taken}\n")
        replace(projects_path, f"{paths}{taken}:/kubelet/{taken}\n")
    print(taken, flush=True)
    time.sleep(0.02)

// What the kernel's caches of a walk cost a neighbour's page cache, and the walker's own memory cgroup.
// It runs in a small guest, since only a machine that is short of memory shows either.
import assert from "node:assert/strict";
import { dirname } from "node:path";
import { Guest } from "../../test/guest/guest.ts";
import { imageOf, unmount } from "../../test/support/mounts.ts";
import type { Bench } from "./report.ts";
import { freshState, growTree, mountFor } from "./tree.ts";

const [guestMiB, neighbourMiB, limitMiB] = [448, 240, 96];
const ours = (group: string): string => `volready prepare /mnt --group ${group}`;

const cases: Record<string, { command: (group: string) => string; limit?: string }> = {
  "kubelet's algorithm": { command: (group) => `/peers/today /mnt ${group} -` },
  "volready, no limit": { command: ours },
  [`volready, memory.max ${limitMiB} MiB`]: { command: ours, limit: "memory.max" },
  [`volready, memory.high ${limitMiB} MiB`]: { command: ours, limit: "memory.high" },
  [`usage, memory.max ${limitMiB} MiB`]: {
    command: () => "volready usage /mnt --method walk",
    limit: "memory.max",
  },
};

/** Prints one `name value` a line. The neighbour reads its file twice, which makes the pages active. */
const script = (command: string, limit?: string): string => `
  mount /dev/vdb /mnt
  sync; echo 3 > /proc/sys/vm/drop_caches
  cd /sys/fs/cgroup; mkdir walker
  (echo $BASHPID > neighbour/cgroup.procs; for pass in 1 2; do dd if=/srv/file of=/dev/null bs=1M status=none; done)
  echo before $(fincore -bno RES /srv/file)
  ${limit ? `echo ${limitMiB}M > walker/${limit}` : ""}
  SECONDS=0; status=0
  (echo $BASHPID > walker/cgroup.procs; exec ${command} > /dev/null) || status=$?
  echo status $status; echo seconds $SECONDS; echo peak $(cat walker/memory.peak)
  echo after $(fincore -bno RES /srv/file)
  cat walker/memory.events walker/memory.stat
  sed -n 's/^full.*total=/stalled /p' walker/memory.pressure
  umount /mnt; rmdir walker`;

export async function benchCaches({ scratch, peers, report, filesystem, files }: Bench): Promise<void> {
  const count = files(100_000);
  const volume = growTree(mountFor(scratch, filesystem, count), 0, count);
  unmount(volume);
  const guest = await Guest.boot({
    disks: [neighbourMiB * 2],
    memoryMiB: guestMiB,
    mounts: { "/peers": dirname(peers.today) },
    qemuArgs: ["-drive", `file=${imageOf(volume)},format=raw,if=virtio,cache=unsafe`],
  });
  try {
    await guest.output(`
      mkfs.ext4 -q /dev/vda; mount /dev/vda /srv; fallocate -l ${neighbourMiB}M /srv/file
      echo +memory > /sys/fs/cgroup/cgroup.subtree_control; mkdir /sys/fs/cgroup/neighbour`);
    for (const [name, { command, limit }] of Object.entries(cases)) {
      const { group } = freshState();
      const output = await guest.output(script(command(group), limit), { timeoutMs: 900_000 });
      const figure = (key: string): number => Number(new RegExp(`^${key} (\\d+)`, "m").exec(output)?.[1]);
      const mebibytes = (key: string): string => `${(figure(key) / 2 ** 20).toFixed(0)} MiB`;
      const outcome = figure("oom_kill") > 0 ? "KILLED for memory" : `${figure("seconds")} s`;
      assert.ok(figure("oom_kill") > 0 || figure("status") === 0, `${name} failed`);
      report.note(
        name,
        filesystem,
        `${outcome}, stalled ${(figure("stalled") / 1e6).toFixed(1)} s; peak ${mebibytes("peak")}, ` +
          `slab left ${mebibytes("slab")}; the neighbour keeps ${mebibytes("after")} of ${mebibytes("before")}`,
      );
    }
  } finally {
    await guest.stop();
  }
}

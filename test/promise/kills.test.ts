// The daemon is killed after each call with which a fast start changes a mount, a mark or a record.
import { existsSync } from "node:fs";
import { beforeAll, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { killAt } from "./kill-at.ts";

const mountCalls = ["open_tree", "mount_setattr", "umount2", "move_mount"];
const recordCalls = [
  "fsetxattr",
  "setxattr",
  "fremovexattr",
  "removexattr",
  "fsync",
  "?rename",
  "?unlink",
  "fchownat",
];

describeWith([disk("xfs"), program("strace", "getfattr")], "a kill at every step, and then a restart", () => {
  const scratch = useScratch();
  let filesystem: string;
  beforeAll(() => {
    filesystem = mountDisk(scratch(), "xfs");
  });

  /** Prepared for group 2000, but for entries that only a sweep can put right. */
  function usedVolume(): string {
    const root = scratch().dir(filesystem);
    shell(
      root,
      "chgrp 2000 .; chmod 2775 .; mkdir -p a/b; touch a/{1..8} a/b/stray; chmod 600 a/?; chmod 2700 a/b; chgrp 7 a/b/stray",
    );
    return root;
  }

  /** Like drivers that keep a list of their targets, and do not look at the mount again. */
  function answerFromMemory({ driver: { handlers } }: Rig): void {
    const { publish, unpublish } = handlers;
    const published = new Set();
    handlers.publish = async (request) => {
      if (!published.has(request.targetPath)) await publish(request);
      published.add(request.targetPath);
    };
    handlers.unpublish = async (request) => {
      await unpublish(request);
      published.delete(request.path);
    };
  }

  it.each([
    { start: "a restart", group: 2000, proxy: { policy: "always" }, steps: recordCalls, some: ["fchownat"] },
    {
      start: "a change of group",
      group: 3000,
      proxy: { idmap: "group" },
      steps: [...mountCalls, ...recordCalls],
      some: ["move_mount", "fchownat"],
    },
    {
      start: "a change of group, with a driver that answers from memory",
      group: 3000,
      proxy: { idmap: "group" },
      steps: mountCalls,
      some: ["move_mount"],
      remembers: true,
    },
  ])(
    "of $start: no bare directory, no stacked mount, no lost sweep",
    async ({ group, proxy, steps, some, remembers }) => {
      const rig = await startRig(
        scratch(),
        { backgroundAfterSeconds: 0.01, ...proxy },
        { maxCallsPerSecond: 50 },
      );
      if (remembers) answerFromMemory(rig);

      for (let nth = 1; ; nth++) {
        const root = usedVolume();
        const volume = rig.volume(root, { group: `${group}` });
        const isSwept = async () => markOf(root) === undefined && !(await rig.isBusyWith(volume.target));
        const trap = await killAt(rig.daemon.pid, steps, nth);
        const answer = await volume.publish();
        await until(
          "it is killed or done",
          async () => trap.hasKilled() || (await isSwept().catch(() => false)),
        );
        await trap.remove();
        const step = `killed after ${trap.calls.join(", ")}; the answer was ${answer.code}`;
        if (trap.hasKilled()) await rig.restart();

        // kubelet calls again only if it has not heard OK.
        if (answer.code !== "OK") {
          await expect
            .poll(() => volume.publish(), { timeout: 20_000, message: step })
            .toMatchObject({ code: "OK" });
        }
        expect(existsSync(`${volume.target}/a/b/stray`), step).toBe(true);
        expect(
          volume.mountOptions().map((options) => options.includes("idmapped")),
          step,
        ).toEqual([group !== 2000]);
        await expect.poll(isSwept, { timeout: 60_000, message: step }).toBe(true);
        expect(notPreparedFor(volume.target, group), step).toEqual([]);
        expect(notPreparedFor(root, 2000), step).toEqual([]);

        expect((await volume.unpublish()).code, step).toBe("OK");
        expect([volume.mountOptions(), existsSync(volume.target)], step).toEqual([[], false]);
        if (!trap.hasKilled()) {
          expect(trap.calls).toEqual(expect.arrayContaining(some));
          break;
        }
      }
    },
  );
});

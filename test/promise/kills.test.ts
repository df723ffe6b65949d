// The daemon is killed after each call with which a fast start changes a mount, a mark or a record.
import { existsSync } from "node:fs";
import { beforeAll, expect, it } from "vitest";
import type { Rig } from "../csi/rig.ts";
import { isMapped, mountsAt } from "../starts/setup.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { killAt } from "./kill-at.ts";
import { startNode } from "./node.ts";

const mountCalls = ["mkdirat", "move_mount", "?renameat", "?renameat2"];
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

describeWith(
  [disk("xfs"), program("strace", "getfattr", "openssl")],
  "a kill at every step, and then a restart",
  () => {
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

    /** Like drivers that keep a list of their mounts, and do not look at them again. */
    function answerFromMemory({ driver: { handlers } }: Rig): void {
      const mounted = new Set();
      for (const [mount, unmount, field] of [
        ["stage", "unstage", "stagingTargetPath"],
        ["publish", "unpublish", "targetPath"],
      ]) {
        const usual = { ...handlers };
        handlers[mount] = async (request) => {
          if (!mounted.has(request[field])) await usual[mount](request);
          mounted.add(request[field]);
        };
        handlers[unmount] = async (request) => {
          await usual[unmount](request);
          mounted.delete(request.path);
        };
      }
    }

    it.each([
      { start: "a restart", group: 2000, steps: recordCalls, some: ["fchownat"] },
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
      {
        start: "a change of group beside a running pod, which maps the target",
        group: 3000,
        proxy: { idmap: "group" },
        steps: mountCalls,
        some: ["move_mount"],
        remembers: true,
        hasNeighbour: true,
      },
    ])(
      "of $start: no bare directory, no stacked mount, no lost sweep",
      async ({ group, proxy, steps, some, remembers, hasNeighbour }) => {
        const node = await startNode(
          scratch(),
          { backgroundAfterSeconds: 0.01, ...proxy },
          { maxCallsPerSecond: 50 },
        );
        const { rig } = node;
        if (remembers) answerFromMemory(rig);

        for (let nth = 1; ; nth++) {
          const root = usedVolume();
          const neighbour =
            hasNeighbour && node.schedule(root, { user: 999, fsGroup: 2000, policy: "OnRootMismatch" });
          if (neighbour) await neighbour.start();
          const pod = node.schedule(root, { user: 1000, fsGroup: group });
          const isSwept = async () => markOf(root) === undefined && !(await rig.isBusyWith(pod.target));
          const trap = await killAt(rig.daemon.pid, steps, nth);
          const answer = await pod.publish();
          await until(
            "it is killed or done",
            async () => trap.hasKilled() || (await isSwept().catch(() => false)),
          );
          await trap.remove();
          const step = `killed after ${trap.calls.join(", ")}; the answer was ${answer.code}`;
          if (trap.hasKilled()) await rig.restart();

          // kubelet calls again only if it has not heard OK.
          if (answer.code !== "OK") await expect(pod.start(), step).resolves.toBeUndefined();
          expect(existsSync(`${pod.target}/a/b/stray`), step).toBe(true);
          expect(
            [mountsAt(pod.stage).length, mountsAt(pod.target).length, isMapped(pod.target)],
            step,
          ).toEqual([proxy ? 1 : 0, 1, group !== 2000]);
          await expect.poll(isSwept, { timeout: 60_000, message: step }).toBe(true);
          expect(notPreparedFor(pod.target, group), step).toEqual([]);
          expect(notPreparedFor(root, 2000), step).toEqual([]);

          await pod.stop();
          if (neighbour) await neighbour.stop();
          expect([mountsAt(pod.stage), mountsAt(pod.target), existsSync(pod.target)], step).toEqual([
            [],
            [],
            false,
          ]);
          if (!trap.hasKilled()) {
            expect(trap.calls).toEqual(expect.arrayContaining(some));
            break;
          }
        }
      },
    );
  },
);

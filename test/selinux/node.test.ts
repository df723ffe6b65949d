// The life of a node with SELinux enforcing, judged by what pods can do. Each test starts where the last ended.
// The stress run installs volready by its chart, and has the slow cases too.
import { beforeAll, beforeEach, describe, expect, it, vi } from "vitest";
import { eventually, patienceMs } from "../kubelet/eventually.ts";
import { guestNeed, hostPrograms } from "../kubelet/node.ts";
import type { Pod, PodOptions } from "../kubelet/workloads.ts";
import { canPack } from "../packages/release.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { stress } from "../support/run.ts";
import { contextCases, contextDisks } from "./contexts.ts";
import { labelAt, SelinuxNode, usedAt } from "./node.ts";

vi.setConfig({ testTimeout: 3 * patienceMs, hookTimeout: 3 * patienceMs });

const [oldLevel, level, otherLevel] = ["s0:c1,c2", "s0:c3,c4", "s0:c5,c6"];
const script = `mkdir dir-1; echo hello > dir-1/file-1; ${usedAt(oldLevel)}`;
const chartNeeds = stress ? [canPack, program("umoci", "strace")] : [];

describeWith(
  [guestNeed, disk("xfs"), disk("ext4"), program(...hostPrograms), ...chartNeeds],
  "SELinux",
  () => {
    const scratch = useScratch();
    let node: SelinuxNode;
    beforeAll(async () => {
      const disks = {
        ...contextDisks,
        data: { type: "xfs", script, driver: "proxied" },
        below: { type: "ext4", script, driver: "proxied" },
        unstaged: { type: "ext4", script, driver: "proxied", accessMode: "ReadWriteOncePod" },
        alone: { type: "ext4", script, driver: "direct" },
      } as const;
      node = await SelinuxNode.boot(scratch(), disks, { controllers: stress });
    });

    describe("a mount made anew", () => contextCases(() => node));

    /** Reads every file and makes one, and then goes on trying both, with a line for each try. */
    function createUser(
      name: string,
      at: string | undefined,
      options: Partial<PodOptions> = {},
      claim = "data",
    ) {
      const use = (options.claims ?? [claim])
        .map((each) => `grep -r hello /${each} > /dev/null && echo hello >> /${each}/by-${name}`)
        .join(" && ");
      const script = `${use} && { while sleep 5; do ${use} && echo works || echo denied; done & }`;
      return node.createPod(name, claim, at, {
        script,
        ...options,
        security: { fsGroup: 3000, ...options.security },
      });
    }
    async function works(pod: Pod): Promise<Pod> {
      expect(await pod.output().catch((error) => node.explain(error))).toMatch(/^exit 0/);
      return pod;
    }
    const start = async (...args: Parameters<typeof createUser>) => works(await createUser(...args));
    async function expectNeverDenied(pod: Pod): Promise<void> {
      const { length } = await pod.output();
      await eventually(`pod ${pod.name} has tried again`, async () => (await pod.output()).length > length);
      expect(await pod.output()).toMatch(/^exit 0(\nworks)+$/);
    }
    async function expectView(at: string): Promise<void> {
      const mounts = (await node.mountsOf("data")).filter((line) => line.includes("/globalmount "));
      expect(mounts.length).toBeGreaterThan(0);
      for (const line of mounts) expect(line).toMatch(new RegExp(`idmapped.*context="${labelAt(at)}"`));
    }

    describe("pods", () => {
      let alone: Pod;
      let running: Pod[];
      beforeAll(() => (stress ? node.installChart() : node.startDaemon()));

      // Or each later test would wait its full time for what cannot come.
      let broken = false;
      beforeEach(({ onTestFailed }) => {
        if (broken) throw new Error("an earlier step failed");
        onTestFailed(() => {
          broken = true;
        });
      });

      it("get a new level and group with no label read or written, where the runtime alone relabels", async () => {
        const [callsAlone, other] = await node.countLabelCalls(() => start("alone", level, {}, "alone"));
        const claims = ["data", "below", "unstaged"];
        const [calls, first] = await node.countLabelCalls(() => start("first", level, { claims }));
        [alone, running] = [other, [first]];
        expect([callsAlone > 0, calls]).toEqual([true, 0]);
        await expectView(level);
        await running[0].untilEvent(/mounted with the SELinux context .* no file is relabelled/);
      });

      it.each([
        ["stages below the path", "below"],
        ["declares staging but mounts at the target", "unstaged"],
      ])("get them too with a driver that %s", async (_, disk) => {
        const mounts = await node.mountsOf(disk);
        expect(mounts.length).toBeGreaterThan(0);
        for (const line of mounts) expect(line).toMatch(new RegExp(`idmapped.*context="${labelAt(level)}"`));
      });

      if (stress) {
        it("are told by doctor which volumes are relabelled", async () => {
          const { checks } = JSON.parse(
            await node.shell("node /opt/volready/dist/cli.cjs doctor --json || true"),
          );
          const lines = checks.filter(({ name }) => name === "relabel").map(({ detail }) => detail);
          expect(lines.sort()).toEqual([
            expect.stringMatching(/^"alone" has about \d+ files, .* it can be labelled by mount$/),
            ...["below", "data", "unstaged"].map(
              (claim) => `none for "${claim}", whose mount has the label "${labelAt(level)}"`,
            ),
          ]);
        });
      }

      it("of another level are denied the volume", async () => {
        await alone.delete();
        const readers = await node.shell(`cd /var/lib/kubelet/pods/${running[0].uid}/volumes/*csi/data/mount
        for level in ${oldLevel} ${level} ${otherLevel}; do
          if runcon system_u:system_r:container_t:$level grep -qs hello dir-1/file-1; then echo $level; fi
        done`);
        expect(readers).toBe(level);
      });

      it("share it, also through a subPath", async () => {
        running.push(await start("sub-path", level, { subPath: "dir-1" }));
        await expectNeverDenied(running[0]);
      });

      if (stress) {
        it("that are read-only and have only the group can read it", async () => {
          const security = { fsGroup: undefined, runAsUser: 7, runAsGroup: 3000 };
          const options = { security, readOnlyClaims: ["data"], script: "grep -r hello /data > /dev/null" };
          running.push(await start("backup", level, options));
        });

        it("are not disturbed by a restart of kubelet", async () => {
          await node.restartKubelet();
          running.push(await start("after-restart", level));
          await expectNeverDenied(running[0]);
          await expectView(level);
        });

        it("are not denied by an upgrade of the chart, nor is one that starts meanwhile", async () => {
          for (const pod of running.splice(1)) await pod.delete();
          await node.upgradeChart(async () => {
            running.push(await start("meanwhile", level));
          });
          for (const pod of running) await expectNeverDenied(pod);
          await expectView(level);
        });
      }

      it("of another level wait while the volume is in use, and then get it", async () => {
        const waiting = await createUser("other-level", otherLevel);
        await waiting.untilEvent(new RegExp(running.map(({ name }) => `\\b${name}\\b`).join("|")));
        expect(await waiting.phase()).toBe("Pending");
        await expectNeverDenied(running[0]);

        for (const pod of running) await pod.delete();
        running = [await works(waiting)];
        await expectView(otherLevel);
      });

      if (stress) {
        it("with no level are left to the runtime", async () => {
          const waiting = await createUser("no-level", undefined);
          await waiting.untilEvent(/other-level/);
          await running[0].delete();
          await node.release("data", await works(waiting));
        });

        it("start although the daemon is killed while their volume is mounted nowhere", async () => {
          const { killed } = await node.killDaemonAt("mkdirat");
          const [pod] = await Promise.all([start("after-kill", level), killed]);
          await node.release("data", pod);
          await node.attached();
          running = [await start("labelled-again", otherLevel)];
          await expectView(otherLevel);
        });
      }

      it("leave nothing mounted, and can read every file once volready has gone", async () => {
        await (stress ? node.uninstallChart() : node.stopDaemon());
        await expectNeverDenied(running[0]);
        await node.release("data", ...running);
        // CRI-O's skip goes by this label alone.
        const root = await node.shell(
          "mkdir -p /mnt/v; mount /dev/disk/data /mnt/v; stat -c %C /mnt/v; umount /mnt/v",
        );
        expect(root).toBe("system_u:object_r:unlabeled_t:s0");
        await start("without", level, { security: { runAsUser: 7 } });
      });
    });
  },
);

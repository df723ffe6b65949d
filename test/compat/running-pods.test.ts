// The daemon is upgraded under pods that the last release started. They must not notice.
import { statSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { hasHistory, lastRelease, releasedBuild } from "../packages/released.ts";
import { startNode } from "../promise/node.ts";
import { asPod, endedJobAt, modeOf, mountsAt, prepareAsKubelet } from "../starts/setup.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program } from "../support/needs.ts";
import { markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { type Scratch, withScratch } from "../support/scratch.ts";

/** At this pace the release's walk is still under way when it is stopped. */
const slowly = { maxCallsPerSecond: 5 };

async function upgrade(rig: Rig, signal: NodeJS.Signals = "SIGTERM"): Promise<void> {
  await rig.daemon.kill(signal);
  Object.assign(rig.config, { maxCallsPerSecond: undefined });
  await rig.restart();
}

/** Prepared for group 2000. The files of user 1000 lack group write, as after a pod with umask 022. */
function usedVolume(scratch: Scratch): string {
  const root = mountDisk(scratch, "xfs");
  prepareAsKubelet(root, 2000);
  asPod(1000, 2000, root, "umask 022; mkdir data; touch $(seq -f data/%g 300)");
  return root;
}

/** The test driver does not stage, so only this access mode gets a mapping. */
const singleWriter = 6;

const swept = (root: string) => until("the sweep has ended", () => markOf(root) === undefined);

describeWith(
  [hasHistory, disk("xfs"), program("chattr", "getfattr", "setpriv", "openssl")],
  "an upgrade",
  () => {
    let released: string;
    beforeAll(async () => {
      released = join(await releasedBuild(lastRelease), "dist/cli.cjs");
    });
    const startRelease = (scratch: Scratch, proxy: object, config: object = {}): Promise<Rig> =>
      startRig(scratch, proxy, config, { program: released });

    it.each([
      [lastRelease, "SIGTERM"],
      [lastRelease, "SIGKILL"],
      ["a327e90", "SIGKILL"],
    ] as const)(
      "from %s after %s finishes a sweep that was under way, and spares what the pod has made private",
      (commit, signal) =>
        withScratch(async (scratch) => {
          const root = usedVolume(scratch);
          const program = join(await releasedBuild(commit), "dist/cli.cjs");
          const rig = await startRig(scratch, { policy: "always", backgroundAfterSeconds: 0.01 }, slowly, {
            program,
          });
          const pod = rig.volume(root);
          expect((await pod.publish()).code).toBe("OK");
          asPod(1000, 2000, root, "touch key; chmod 600 key");
          await rig.daemon.kill(signal);
          expect(markOf(root)).toMatch(/^v[23]:ownership=sweep/);
          expect(notPreparedFor(root, 2000).length).toBeGreaterThan(1);

          await upgrade(rig);
          await swept(root);
          expect([notPreparedFor(root, 2000), modeOf(root, "key")]).toEqual([["key"], "600"]);

          // A kubelet that restarts publishes the volume again.
          expect((await pod.publish()).code).toBe("OK");
          await endedJobAt(rig, pod.target);
          expect(modeOf(root, "key")).toBe("600");
          expect([(await pod.unpublish()).code, mountsAt(pod.target)]).toEqual(["OK", []]);
        }),
    );

    it("gives the next pod a sweep that the last one left unfinished", () =>
      withScratch(async (scratch) => {
        const root = usedVolume(scratch);
        const rig = await startRelease(scratch, { policy: "always", backgroundAfterSeconds: 0.01 }, slowly);
        const pod = rig.volume(root);
        expect([(await pod.publish()).code, (await pod.unpublish()).code]).toEqual(["OK", "OK"]);
        expect(markOf(root)).toMatch(/^v3:ownership=sweep/);

        rig.config.csi[0].policy = "on-root-mismatch";
        await upgrade(rig);
        expect((await rig.volume(root).publish()).code).toBe("OK");
        await swept(root);
        expect(notPreparedFor(root, 2000)).toEqual([]);
      }));

    it.each([
      ["has ended", {}],
      ["is under way", slowly],
    ])("leaves a mapping mounted under its pod, whose sweep %s", (_, pace) =>
      withScratch(async (scratch) => {
        const root = usedVolume(scratch);
        const rig = await startRelease(scratch, { idmap: "group" }, pace);
        const pod = rig.volume(root, { group: "3000", accessMode: singleWriter });
        expect((await pod.publish()).code).toBe("OK");
        if (pace !== slowly) await swept(root);
        const mounts = mountsAt(pod.target);
        expect(mounts).toEqual([expect.stringContaining("idmapped")]);
        asPod(1000, 3000, pod.target, "touch key; chmod 600 key");
        await rig.daemon.kill("SIGTERM");
        expect(markOf(root) !== undefined).toBe(pace === slowly);

        await upgrade(rig);
        await swept(root);
        expect([notPreparedFor(pod.target, 3000), notPreparedFor(root, 2000)]).toEqual([["key"], ["key"]]);

        // Neither a second publish of that pod, nor a second pod of its group, may change the disk or its mount.
        const before = snapshot(root);
        const second = rig.volume(root, { group: "3000" });
        expect([(await pod.publish()).code, (await second.publish()).code]).toEqual(["OK", "OK"]);
        expect([touchedBetween(before, snapshot(root)), mountsAt(pod.target)]).toEqual([[], mounts]);
        for (const { target } of [pod, second]) asPod(1001, 3000, target, "echo more >> data/1");
        for (const each of [pod, second])
          expect([(await each.unpublish()).code, mountsAt(each.target)]).toEqual(["OK", []]);
      }),
    );

    it("keeps the view of a stage with its volume's record", () =>
      withScratch(async (scratch) => {
        const root = usedVolume(scratch);
        const node = await startNode(scratch, { idmap: "group" }, {}, undefined, { program: released });
        const app = { user: 1000, fsGroup: 3000, policy: "OnRootMismatch" } as const;
        const first = node.schedule(root, app);
        await first.start();
        await swept(root);
        await node.rig.daemon.kill("SIGTERM");
        // A real context needs SELinux. It is stored beside the mapping, and only the record says that it is volready's.
        const { stateDir } = node.rig.daemon;
        shell(stateDir, `sed -i 's/"view":{/&"context":"u:r:t:s0",/' staged/*.json`);

        await upgrade(node.rig);
        const confined = node.schedule(root, { ...app, hostUsers: false });
        expect((await confined.publish()).details).toContain(first.name);
        const [file, ...others] = shell(stateDir, "find published staged records -type f").trim().split("\n");
        expect([others, JSON.parse(shell(stateDir, `cat ${file}`))]).toMatchObject([
          [],
          {
            stage: { view: { context: "u:r:t:s0", mapping: { group: { shown: 3000 } } } },
            pods: [{ id: first.target }],
          },
        ]);
        asPod(1001, 3000, first.target, "echo more >> data/1");
      }));

    it("keeps two mappings of one volume apart", () =>
      withScratch(async (scratch) => {
        const root = usedVolume(scratch);
        const rig = await startRelease(scratch, { idmap: "group" });
        const groups = [3000, 4000];
        const pods = groups.map((group) => rig.volume(root, { group: `${group}`, accessMode: singleWriter }));
        for (const pod of pods) {
          expect((await pod.publish()).code).toBe("OK");
          await swept(root);
        }
        const mounts = pods.map(({ target }) => mountsAt(target));
        const before = snapshot(root);

        await upgrade(rig);
        for (const pod of pods) expect((await pod.publish()).code).toBe("OK");
        expect(pods.map(({ target }) => statSync(target).gid)).toEqual(groups);
        expect(pods.map(({ target }) => mountsAt(target))).toEqual(mounts);
        expect(touchedBetween(before, snapshot(root))).toEqual([]);
      }));

    it("mends the release's leftovers at the next start, and widens nothing else", () =>
      withScratch(async (scratch) => {
        const root = mountDisk(scratch, "xfs");
        shell(root, "touch frozen plain; chattr +i frozen");
        const rig = await startRelease(scratch, {});
        const pod = rig.volume(root);
        expect((await pod.publish()).code).toBe("OK");
        asPod(1000, 2000, root, "touch key; chmod 600 key");
        expect([(await pod.unpublish()).code, markOf(root)]).toEqual([
          "OK",
          expect.stringMatching(/^v3:.*leftovers/),
        ]);
        shell(root, "chattr -i frozen");

        await upgrade(rig);
        expect((await rig.volume(root).publish()).code).toBe("OK");
        expect([notPreparedFor(root, 2000), modeOf(root, "key"), markOf(root)]).toEqual([
          ["key"],
          "600",
          undefined,
        ]);
      }));
  },
);

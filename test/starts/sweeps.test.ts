import { chmodSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, describe, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { openFilesOf } from "../daemon/setup.ts";
import { startDaemon } from "../support/daemon.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { endedJobAt, jobsAt, modeOf, mountsAt, prepareAsKubelet, stalledTree } from "./setup.ts";

describeWith([fuse, program("getfattr")], "starting before the walk ends", () => {
  const scratch = useScratch();
  const settings = { policy: "always", backgroundAfterSeconds: 1, allowAttributes: ["policy"] };
  const onRootMismatch = { attributes: { "volready/policy": "on-root-mismatch" } };
  let rig: Rig;
  beforeAll(async () => {
    rig = await startRig(scratch(), settings);
  });

  it("answers after the head start, and sweeps behind the pod", async () => {
    const mount = await stalledTree(scratch(), "chmod 600 far/old");
    const volume = rig.volume(mount.path);
    expect((await volume.publish()).code).toBe("OK");
    expect(await jobsAt(rig, volume.target)).toMatchObject([
      { state: "running", step: "sweeping", strategy: "swept", whyNotFaster: "policy-always" },
    ]);
    expect(markOf(mount.backing)).toMatch(/^v3:ownership=sweep,group=sweep@\d+;group=2000$/);

    chmodSync(join(volume.target, "far/new"), 0o600);
    await mount.clear();
    expect(await endedJobAt(rig, volume.target)).toMatchObject({ state: "done", sweep: { mended: 0 } });
    expect([modeOf(mount.backing, "far/old"), modeOf(mount.backing, "far/new")]).toEqual(["660", "600"]);
    expect(markOf(mount.backing)).toBeUndefined();
    expect(await rig.metric("volready_csi_pod_wait_seconds_count", { strategy: "swept" })).toBe(1);
  });

  it("leaves a file that the pod makes private while the sweep waits for its turn to write", async () => {
    const turnMs = 250;
    const hasty = { ...settings, backgroundAfterSeconds: 0.01 };
    const capped = await startRig(scratch(), hasty, { maxCallsPerSecond: 1000 / turnMs });
    const root = scratch().dir();
    shell(root, "touch secret");
    prepareAsKubelet(root, 2000);
    shell(root, "chmod 640 secret");
    const volume = capped.volume(root);
    expect((await volume.publish()).code).toBe("OK");

    await until("the sweep has pinned the file", () =>
      openFilesOf(capped.daemon.pid).some((path) => path.endsWith("/secret")),
    );
    // The next turn is its stat, and the one after would be its chmod.
    await sleep(1.4 * turnMs);
    chmodSync(join(volume.target, "secret"), 0o600);
    expect(await endedJobAt(capped, volume.target)).toMatchObject({ state: "done", strategy: "swept" });
    expect(modeOf(root, "secret")).toBe("600");
  });

  it("answers at the end of a walk that is quicker, and writes nothing to a right tree", async () => {
    const patient = await startRig(scratch(), { ...settings, backgroundAfterSeconds: 600 });
    const root = scratch().dir();
    shell(root, "touch file");
    prepareAsKubelet(root, 2000);
    const before = snapshot(root);
    const volume = patient.volume(root);
    expect((await volume.publish()).code).toBe("OK");
    expect(await jobsAt(patient, volume.target)).toMatchObject([{ state: "done", strategy: "walked" }]);
    expect(touchedBetween(before, snapshot(root))).toEqual([]);
  });

  it("mends at once a root mode that the driver has reset", async () => {
    const mount = await stalledTree(scratch(), "chmod 00755 .");
    expect((await rig.volume(mount.path, onRootMismatch).publish()).code).toBe("OK");
    expect(modeOf(mount.backing)).toBe("2775");
    await mount.clear();
  });

  it("does not hold the pod for a mode that lacks bits", async () => {
    const mount = await stalledTree(scratch(), "chmod 400 near");
    expect((await rig.volume(mount.path).publish()).code).toBe("OK");
    await mount.clear();
  });

  it.each([
    ["a wrong group met in the head start", "chgrp 7 near", "wrong-entries"],
    ["a root of another group", "chgrp 7 .", "idmap-off"],
    ["an interrupted walk", "setfattr -n trusted.volready.pending -v v1:ownership,group .", "interrupted"],
  ])("holds the pod to the end after %s", async (_, script, whyNotFaster) => {
    const mount = await stalledTree(scratch(), script);
    const volume = rig.volume(mount.path);
    expect((await volume.publish({ timeoutMs: 4000 })).code).toBe("ABORTED");
    await mount.clear();
    expect((await volume.publish()).code).toBe("OK");
    expect(await jobsAt(rig, volume.target)).toMatchObject([
      { state: "done", strategy: "walked", whyNotFaster },
    ]);
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
  });

  it("mends a wrong group that it finds late, and says that the pod started too early", async () => {
    const mount = await stalledTree(scratch(), "chgrp 7 far/old");
    const volume = rig.volume(mount.path);
    expect((await volume.publish()).code).toBe("OK");
    await mount.clear();
    expect(await endedJobAt(rig, volume.target)).toMatchObject({ sweep: { mended: 1 } });
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
    expect(await rig.metric("volready_sweep_mended_entries_total")).toBe(1);
    await until("it is logged", () => rig.daemon.stderr().includes("started too early"));
  });

  describe("a sweep that is cut short", () => {
    /** The pod has started, and has made `far/new` private. */
    async function sweeping(on: Rig) {
      const mount = await stalledTree(scratch(), "chmod 600 far/old");
      const volume = on.volume(mount.path);
      expect((await volume.publish()).code).toBe("OK");
      await mount.untilHanging();
      chmodSync(join(mount.backing, "far/new"), 0o600);
      const modes = () => [modeOf(mount.backing, "far/old"), modeOf(mount.backing, "far/new")];
      return { mount, volume, modes };
    }

    it("by an unpublish is owed to the next start, which still gets its head start", async () => {
      const debug = await startRig(scratch(), settings, { logLevel: "debug" });
      const { mount, volume, modes } = await sweeping(debug);
      const unpublishing = volume.unpublish();
      await until("the sweep is told to stop", () =>
        debug.daemon.stderr().includes("letting go of the volume"),
      );
      await mount.clear();
      expect((await unpublishing).code).toBe("OK");
      expect([mountsAt(volume.target), modes()]).toEqual([[], ["600", "600"]]);

      await mount.inject({ ops: ["readdir"], error: "hang", path: "far" });
      const next = debug.volume(mount.path, onRootMismatch);
      expect((await next.publish()).code).toBe("OK");
      await mount.clear();
      expect(await endedJobAt(debug, next.target)).toMatchObject({
        strategy: "swept",
        whyNotFaster: "sweep-unfinished",
      });
      expect(modes()).toEqual(["660", "600"]);
    });

    it("by a crash is taken up by the next daemon, unasked", async () => {
      const doomed = await startRig(scratch(), settings);
      const { mount, modes } = await sweeping(doomed);
      const killed = doomed.daemon.kill("SIGKILL");
      await mount.clear();
      await killed;
      expect(modes()).toEqual(["600", "600"]);

      const daemon = await startDaemon(doomed.config, { home: doomed.daemon.home });
      scratch().defer(() => daemon.stop());
      await until("the sweep has ended", () => markOf(mount.backing) === undefined);
      expect(modes()).toEqual(["660", "600"]);
    });

    it("gives way to a pod of another group, and does not take the tree back", async () => {
      const { mount, volume } = await sweeping(rig);
      const other = rig.volume(mount.path, { group: "3000" });
      const publishing = other.publish();
      await until("the other pod's job waits", async () => (await jobsAt(rig, other.target)).length > 0);
      await mount.clear();
      expect((await publishing).code).toBe("OK");
      await until(
        "the sweep was looked at again",
        async () => (await jobsAt(rig, volume.target)).at(1)?.state === "skipped",
      );
      expect(notPreparedFor(mount.backing, 3000)).toEqual([]);
      expect(await rig.metric("volready_csi_lockouts_total")).toBe(1);
      await until("the lockout is logged", () =>
        rig.daemon.logs().some(({ path, msg }) => path === volume.target && msg.includes("locked out")),
      );
    });
  });

  it("leaves a running sweep alone when kubelet publishes again", async () => {
    const mount = await stalledTree(scratch());
    const volume = rig.volume(mount.path);
    expect([(await volume.publish()).code, (await volume.publish()).code]).toEqual(["OK", "OK"]);
    expect(await jobsAt(rig, volume.target)).toMatchObject([{ step: "sweeping" }]);
    await mount.clear();
    await endedJobAt(rig, volume.target);
    expect(statSync(mount.backing).gid).toBe(2000);
  });
});

// Each way in which the proxy starts a pod reaches the inode scan, which alone opens files by their handles.
import { mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { startRig } from "../csi/rig.ts";
import { endedJobAt, isMapped, prepareAsKubelet } from "../starts/setup.ts";
import { disks } from "../support/engine.ts";
import { imageOf, mountBind, mountDisk, unmount } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";

describeWith([...disks.map(disk), program("getfattr", "strace")], "the inode scan behind the proxy", () => {
  const scratch = useScratch();

  describe.each(disks)("on %s", (type) => {
    it.each([
      ["scanned", 2000, {}],
      ["swept", 2000, { backgroundAfterSeconds: 0.01 }],
      ["mapped", 3000, { idmap: "group" }],
    ])("serves a start that is %s", async (strategy, group, settings) => {
      const path = mountDisk(scratch(), type);
      shell(path, "mkdir d{1..3}; touch d{1..3}/{1..50}");
      prepareAsKubelet(path, 2000);
      shell(path, "chmod g-w d?/1");

      const log = join(scratch().dir(), "calls");
      const wrapper = ["strace", "-Dfo", log, "--seccomp-bpf", "-e", "trace=open_by_handle_at"];
      // The scan must outlast the head start.
      if (strategy === "swept") wrapper.push("-e", "inject=open_by_handle_at:delay_enter=1s");
      const rig = await startRig(scratch(), { policy: "always", ...settings }, {}, { wrapper });
      const stage = join(rig.home, "globalmount");
      mkdirSync(stage);
      const { request, target, unpublish } = rig.volume(mountBind(path, stage), { group: `${group}` });
      expect((await rig.call("publish", { ...request, stagingTargetPath: stage })).code).toBe("OK");

      const job = await endedJobAt(rig, target);
      expect([job.state, job.strategy, job.whyNotScanned]).toEqual(["done", strategy, undefined]);
      expect(readFileSync(log, "utf8").match(/open_by_handle_at\(/g)).toHaveLength(3);
      expect([notPreparedFor(target, group), notPreparedFor(path, 2000)]).toEqual([[], []]);
      expect([isMapped(stage), markOf(path)]).toEqual([strategy === "mapped", undefined]);
      expect((await unpublish()).code).toBe("OK");
      for (const point of [stage, path]) unmount(point);
      await until("the disk is free", () => run("losetup", "--associated", imageOf(path)) === "");
    });
  });
});

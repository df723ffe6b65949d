import { expect, it } from "vitest";
import { Opener } from "../../src/platform/tree/opener.ts";
import { mountFuse } from "../support/fuse.ts";
import { describeWith, fuse } from "../support/needs.ts";
import { withScratch } from "../support/scratch.ts";

describeWith([fuse], "opening a root on very slow storage", () => {
  it("refuses an ordinary caller, and serves a patient one", () =>
    withScratch(async (scratch) => {
      const slow = await mountFuse(scratch);
      await slow.inject({ ops: ["statfs"], error: "hang" });
      scratch.defer(() => slow.clear());
      const opener = new Opener();

      const patient = opener.open(slow.path, { patient: true });
      await expect(opener.open(slow.path, {})).rejects.toMatchObject({ code: "busy" });
      await slow.clear();
      const { root, close } = await patient;
      expect(root.facts.isDirectory).toBe(true);
      await close();
    }));

  it("does not blame the mount above for one that hangs as soon as it is made", () =>
    withScratch(async (scratch) => {
      const opener = new Opener({ patterns: [`${scratch.path}/*`], patienceMs: 3000 });
      const healthy = () => opener.withRoot(scratch.dir(), {}, async (root) => root.facts.isDirectory);
      await healthy();
      const dead = await mountFuse(scratch, { cacheSeconds: 0 });
      await dead.inject({ ops: ["lookup"], error: "hang" });
      scratch.defer(() => dead.clear());

      const stuck = Array.from({ length: 8 }, (_, at) =>
        opener.open(`${dead.path}/${at}`, {}).catch(({ code }) => code),
      );
      expect(await healthy()).toBe(true);
      expect(await Promise.all(stuck)).toEqual(Array(8).fill("busy"));
      expect(await healthy()).toBe(true);
    }));
});

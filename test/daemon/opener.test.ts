import { expect, it } from "vitest";
import { Opener } from "../../src/tree/opener.ts";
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
});

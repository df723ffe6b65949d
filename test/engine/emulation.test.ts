import { expect, it } from "vitest";
import { commands, treesOn } from "../support/engine.ts";
import { mountBind } from "../support/mounts.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { snapshot, touchedBetween } from "../support/oracle.ts";
import { run, shell } from "../support/run.ts";

const emulator = `qemu-${run("uname", "-m").trim()}`;

describeWith([mounts, program(emulator, "getfattr")], "qemu-user, whose statx gives no mount ID", () => {
  const scratch = useScratch();
  const newTree = treesOn(scratch);
  const { prepare } = commands(scratch, () => ({ prefix: [emulator] }));

  it("prepares a tree, and leaves bind mounts of the same filesystem alone", {
    timeout: 300_000,
  }, async () => {
    const outside = newTree("mkdir directory; touch directory/secret file");
    const tree = newTree("mkdir -p a/bound; touch a/file a/own");
    mountBind(`${outside}/directory`, `${tree}/a/bound`);
    mountBind(`${outside}/file`, `${tree}/a/file`);
    const before = snapshot(outside);
    expect((await prepare(tree, "--group", 2000)).json).toMatchObject({
      state: "done",
      mountsSkipped: ["a/bound", "a/file"],
    });
    expect(touchedBetween(before, snapshot(outside))).toEqual([]);
    expect(shell(tree, "stat -c '%g %a' . a a/own")).toBe("2000 2775\n2000 2775\n2000 664\n");
  });
});

// A mark belongs to a subtree of a filesystem, however that is reached. test/nfs has the cases with a server.
import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { daemonIn } from "../daemon/setup.ts";
import { startCli } from "../support/cli.ts";
import { libraryUnder, stateDirOf } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind, mountDisk, mountTmpfs } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";
import { asOldKernel } from "../support/tools.ts";

const noSysAdmin = ["setpriv", "--bounding-set=-sys_admin"];

describeWith([disk("ext4"), fuse, program("setpriv", "getfattr")], "an interrupted parent", () => {
  const scratch = useScratch();
  const onDisk = async () => mountDisk(scratch(), "ext4");
  const onFuse = async () => (await mountFuse(scratch(), { xattrs: false, cacheSeconds: 0 })).path;

  describe.each([
    ["on its root", onDisk, () => [], "xattr"],
    ["on its root, with only mountinfo to go by", onDisk, asOldKernel, "xattr"],
    ["in the state directory for want of CAP_SYS_ADMIN", onDisk, () => noSysAdmin, "state-dir"],
    ["in the state directory for want of xattrs", onFuse, () => [], "state-dir"],
  ])("marked %s", (_, mount, prefix, place) => {
    it("keeps a child from being skipped by any path, and no other tree, until it is finished", async () => {
      const top = await mount();
      const [parent, child, neighbour] = [`${top}/pv`, `${top}/pv/a/child`, `${top}/pv2`];
      shell(top, "mkdir -p pv/a/child pv2; touch pv/a/child/f{1..200} pv2/f");
      const prepare = libraryUnder(scratch(), prefix());
      const stateOf = async (path) => (await prepare({ path, group: 2000 })).state;
      expect([await stateOf(parent), await stateOf(neighbour)]).toEqual(["done", "done"]);
      const bound = mountBind(child, scratch().dir());

      const flags = ["--group", 3000, "--modes", "keep", "--max-calls-per-second", 20];
      const walk = startCli(["prepare", parent, ...flags], {
        stateDir: stateDirOf(scratch()),
        prefix: prefix(),
      });
      await until("a file has the new group", () => shell(child, "find . -type f -gid 3000 -print -quit"));
      walk.child.kill("SIGKILL");
      await walk.finished;
      // As if the walk had not yet come to the directory itself.
      shell(child, "chgrp 2000 .");
      expect(markOf(parent) === undefined).toBe(place === "state-dir");

      for (const path of [bound, child]) expect(await stateOf(path), path).toBe("done");
      expect(notPreparedFor(child, 2000)).toEqual([]);
      expect(await stateOf(neighbour)).toBe("skipped");
      expect([await stateOf(parent), await stateOf(bound)]).toEqual(["done", "skipped"]);
    });
  });

  it("with leftovers has a child mended, and nothing private in it widened", async () => {
    const parent = `${await onDisk()}/pv`;
    run("mkdir", "-p", `${parent}/child/private`);
    const prepare = libraryUnder(scratch(), noSysAdmin);
    await prepare({ path: `${parent}/child`, group: 2000 });
    shell(parent, "touch child/stuck; chgrp 7 child/stuck; chattr +i child/stuck");
    expect(await prepare({ path: parent, group: 2000 })).toMatchObject({
      state: "failed",
      mark: "state-dir",
    });
    shell(parent, "chattr -i child/stuck; chmod 2700 child/private");

    const bound = mountBind(`${parent}/child`, scratch().dir());
    expect(await prepare({ path: bound, group: 2000 })).toMatchObject({ state: "done", changed: 1 });
    expect(shell(bound, "stat -c %g:%a stuck private")).toBe("2000:664\n2000:2700\n");
  });

  it("costs a skip no reading of the node's mounts", async () => {
    const [volume, crowd] = [mountTmpfs(scratch()), mountTmpfs(scratch())];
    const daemon = await daemonIn(scratch(), {}, { wrapper: asOldKernel() });
    const prepare = async () =>
      (await daemon.call("POST", "/v1/prepare", { path: volume, group: 2000 })).body;
    const bytesRead = () => Number(/rchar: (\d+)/.exec(readFileSync(`/proc/${daemon.pid}/io`, "utf8"))?.[1]);
    shell(crowd, "mount --make-private .; for n in {1..9}; do mkdir $n; mount --rbind . $n; done");
    try {
      expect(readFileSync("/proc/self/mountinfo").length).toBeGreaterThan(40_000);
      expect((await prepare()).state).toBe("done");
      // Any mount on the machine causes one reading, so the cheapest skip counts.
      await until("a skip reads next to nothing", async () => {
        const before = bytesRead();
        expect((await prepare()).state).toBe("skipped");
        return bytesRead() - before < 4000;
      });
    } finally {
      run("umount", "--lazy", crowd);
    }
  });
});

// A volume may go back to a node that runs the last release, which must not trust a root over unfinished work.
import { join } from "node:path";
import { beforeAll, describe, expect, it } from "vitest";
import { startRig } from "../csi/rig.ts";
import { hasHistory, releasedCheckout } from "../packages/released.ts";
import { runCli, startCli } from "../support/cli.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";

describeWith(
  [hasHistory, disk("xfs"), fuse, program("chattr", "setpriv")],
  "the last release does not skip",
  () => {
    const scratch = useScratch();
    let released: string;
    beforeAll(async () => {
      released = join(await releasedCheckout(), "dist/cli.cjs");
    });

    /** The root matches group 2000, and no file has kubelet's mode. */
    function fill(root: string): string {
      shell(root, "chgrp 2000 .; chmod 2775 .; touch {1..300}");
      return root;
    }

    async function expectWalk(root: string, stateDir: string): Promise<void> {
      expect(shell(root, "stat -c %g:%a .")).toBe("2000:2775\n");
      expect(notPreparedFor(root, 2000)).not.toEqual([]);
      const { json } = await runCli(["prepare", root, "--group", 2000, "--json"], {
        program: released,
        stateDir,
      });
      expect([json.state, notPreparedFor(root, 2000)]).toEqual(["done", []]);
    }

    const withoutSysAdmin = ["setpriv", "--bounding-set=-sys_admin"];
    describe.each([
      ["on the root", () => mountDisk(scratch(), "xfs"), []],
      ["in the state directory", () => mountDisk(scratch(), "xfs"), withoutSysAdmin],
      [
        "in the state directory, for network storage",
        async () => (await mountFuse(scratch(), { xattrs: false })).path,
        [],
      ],
    ])("where this checkout left its mark %s", (_, mount, wrapper) => {
      it("after a kill", async () => {
        const [root, stateDir] = [fill(await mount()), scratch().dir()];
        const flags = ["--group", 3000, "--modes", "keep", "--max-calls-per-second", 20];
        const walk = startCli(["prepare", root, ...flags], { stateDir, prefix: wrapper });
        await until("an entry has the new group", () => shell(root, "find . -gid 3000 -print -quit"));
        walk.child.kill("SIGKILL");
        await walk.finished;
        await expectWalk(root, stateDir);
      });

      it("after a sweep that was stopped", async () => {
        const root = fill(await mount());
        const proxy = { policy: "always", backgroundAfterSeconds: 0.01 };
        const rig = await startRig(scratch(), proxy, { maxCallsPerSecond: 10 }, { wrapper });
        const volume = rig.volume(root);
        expect([(await volume.publish()).code, (await volume.unpublish()).code]).toEqual(["OK", "OK"]);
        await expectWalk(root, rig.daemon.stateDir);
      });
    });

    it("over leftovers", async () => {
      const root = fill(mountDisk(scratch(), "xfs"));
      shell(root, "chgrp 7 1; chattr +i 1");
      const rig = await startRig(scratch(), { policy: "always" });
      expect((await rig.volume(root).publish()).code).toBe("OK");
      shell(root, "chattr -i 1");
      await expectWalk(root, scratch().dir());
    });

    it("over a mapping's sweep that was stopped, on a node that knows nothing of it", async () => {
      const root = fill(mountDisk(scratch(), "xfs"));
      const rig = await startRig(scratch(), { idmap: "group" }, { maxCallsPerSecond: 10 });
      const volume = rig.volume(root, { group: "3000" });
      expect((await volume.publish()).code).toBe("OK");
      expect(volume.mountOptions()).toEqual([expect.stringContaining("idmapped")]);
      expect((await volume.unpublish()).code).toBe("OK");
      await expectWalk(root, scratch().dir());
    });
  },
);

// The rows of docs/modes.md that hold only in some situation, through the CSI proxy. test/nri/needed.test.ts runs the others.
import { beforeAll, expect, it } from "vitest";
import { type Node, startNode } from "../promise/node.ts";
import { modesTable, shownEntry } from "../support/modes-table.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { shell } from "../support/run.ts";
import { modeOf, prepareAsKubelet, stalledTree } from "./setup.ts";

const app = { user: 1000, fsGroup: 2000 };

describeWith([fuse, program("getfattr", "openssl")], "what an entry gets", () => {
  const scratch = useScratch();
  let node: Node;
  beforeAll(async () => {
    node = await startNode(
      scratch(),
      { backgroundAfterSeconds: 0.5, idmap: "group-and-owner" },
      {},
      "does not stage",
    );
  });

  /** Each returns the directory that holds the entry, once the work has ended. */
  const situations = {
    async "behind a pod"({ script, rule }) {
      const [before, since] = rule.includes("has changed") ? [":", script] : [script, ":"];
      const mount = await stalledTree(scratch(), `cd far; ${before}; chmod 600 old`);
      const pod = node.schedule(mount.path, app);
      await pod.start();
      shell(`${mount.backing}/far`, since);
      await mount.clear();
      await pod.event("VolumeSwept");
      expect(modeOf(mount.backing, "far/old")).toBe("660");
      return `${mount.backing}/far`;
    },
    async "with leftovers"({ script }) {
      const mount = await stalledTree(scratch(), "chgrp 0 . far/old");
      await mount.clear();
      await mount.inject({ ops: ["chown"], error: "EPERM", path: "far/old" });
      const first = node.schedule(mount.path, { ...app, policy: "OnRootMismatch" });
      await first.start();
      await first.stop();
      await mount.clear();
      shell(`${mount.backing}/far`, script);
      await node.schedule(mount.path, { ...app, policy: "OnRootMismatch" }).start();
      await node.untilIdle();
      expect(shell(mount.backing, "stat -c %g far/old")).toBe("2000\n");
      return `${mount.backing}/far`;
    },
    async "with owners swapped"({ script }) {
      const root = scratch().dir();
      shell(root, "touch {1..20}; chown 7 *");
      prepareAsKubelet(root, 7);
      shell(root, script);
      await node.schedule(root, app).start();
      await node.untilIdle();
      return root;
    },
  };

  it.each(modesTable.filter(({ situation }) => situation))("$situation, one that $rule", async (row) => {
    expect([row.modes, row.users]).toEqual(["kubelet", `${app.user}`]);
    expect(shownEntry(await situations[row.situation](row))).toBe(row.after);
  });
});

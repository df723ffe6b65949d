import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { it } from "vitest";
import { profileNames } from "../csi/profiles.ts";
import { stalledTree } from "../starts/setup.ts";
import { describeWith, fuse, mounts, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { startNode } from "./node.ts";

describeWith([mounts, program("openssl")], "a pod gets its group, and leaves no mount", () => {
  const scratch = useScratch();

  it.concurrent.for(profileNames)("with a driver that %s", async (profile, { expect }) => {
    const node = await startNode(scratch(), {}, {}, profile);
    const directory = scratch().dir();
    writeFileSync(join(directory, "file"), "", { mode: 0o600 });
    const pod = node.schedule(directory, { user: 1000, fsGroup: 2000 });
    await pod.start();
    expect(statSync(join(pod.target, "file"))).toMatchObject({ gid: 2000, mode: 0o100660 });
    await pod.stop();
    expect(readFileSync("/proc/self/mountinfo", "utf8")).not.toContain(`${node.rig.home}/`);
  });
});

describeWith([fuse, program("openssl")], "a driver that resets the root's mode", () => {
  const scratch = useScratch();

  it("causes no false skip after a change of group is cut short and rolled back", async ({ expect }) => {
    const node = await startNode(scratch(), {}, {}, "resets the root's mode");
    const mount = await stalledTree(scratch());
    const podOf = (fsGroup: number) =>
      node.schedule(mount.path, { user: 1000, fsGroup, policy: "OnRootMismatch" });
    const changed = podOf(3000);
    const publishing = changed.publish();
    await until("the walk is half done", () => statSync(join(mount.backing, "far")).gid === 3000);
    // A process cannot end while FUSE holds one of its calls.
    await Promise.all([node.rig.daemon.kill("SIGKILL"), mount.clear(), publishing]);
    await node.rig.restart();
    await changed.stop();
    expect(notPreparedFor(mount.backing, 2000)).toContainEqual(expect.stringContaining("far"));

    await podOf(2000).start();
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
  });
});

// With default settings, what the next start makes of a walk that did not end well.
import { beforeAll, expect, it } from "vitest";
import { type Node, startNode } from "../promise/node.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { asPod, jobsAt, modeOf, stalledTree } from "./setup.ts";

const app = { user: 1000, fsGroup: 3000, policy: "OnRootMismatch" } as const;

describeWith([fuse, program("getfattr", "setpriv", "openssl")], "a walk that did not end", () => {
  const scratch = useScratch();
  let node: Node;
  beforeAll(async () => {
    node = await startNode(scratch());
  });

  it("is not done again once kubelet has finished it", async () => {
    const mount = await stalledTree(scratch());
    const first = node.schedule(mount.path, app);
    expect((await first.publish(3000)).code).toBe("ABORTED");
    await expect.poll(() => markOf(mount.backing), { timeout: 30_000 }).toBeDefined();
    await Promise.all([node.rig.daemon.kill("SIGKILL"), mount.clear()]);
    await first.startWithoutVolready();
    asPod(1000, 3000, mount.backing, "mkdir -m 700 db");
    await node.rig.restart();
    await first.stop();

    const next = node.schedule(mount.path, app);
    await next.start();
    expect(await jobsAt(node.rig, next.target)).toMatchObject([{ state: "skipped" }]);
    expect([modeOf(mount.backing, "db"), markOf(mount.backing)]).toEqual(["2700", undefined]);
  });

  it("because one listing failed is repeated before the pod starts", async () => {
    const mount = await stalledTree(scratch(), "chmod 600 far/*");
    await mount.clear();
    await mount.inject({ ops: ["readdir"], error: "EIO", path: "far", times: 1 });
    await node.schedule(mount.path, app).start();
    expect([notPreparedFor(mount.backing, 3000), markOf(mount.backing)]).toEqual([[], undefined]);
  });

  it("because a listing keeps failing keeps the pod waiting with an event, as under kubelet", async () => {
    const mount = await stalledTree(scratch(), "chmod 600 far/*; sleep 0.1");
    await mount.clear();
    await mount.inject({ ops: ["readdir"], error: "EIO", path: "far" });
    const pod = node.schedule(mount.path, app);
    for (let tries = 0; tries < 5; tries++) expect((await pod.publish()).code).toBe("ABORTED");
    expect(await pod.event("VolumeNotPrepared")).toContain("EIO");
    expect(shell(mount.backing, "stat -c %g .")).not.toBe("3000\n");
    await mount.clear();

    await pod.start();
    expect(shell(mount.backing, "stat -c %a:%g far/old far/new")).toBe("660:3000\n660:3000\n");
    expect(markOf(mount.backing)).toBeUndefined();
  });
});

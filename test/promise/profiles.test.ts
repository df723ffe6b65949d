import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { it } from "vitest";
import { profileNames } from "../csi/profiles.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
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

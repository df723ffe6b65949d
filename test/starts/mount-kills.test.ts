// A process that replaces a mount is killed after each call, and never comes back. test/selinux/contexts.ts does
// the same to a change of context.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { beforeAll, expect, it, onTestFinished } from "vitest";
import { startsAddon } from "../../src/platform/native/starts.ts";
import { mendMount } from "../../src/platform/tree/mount-points.ts";
import { openRoot } from "../../src/platform/tree/root.ts";
import { killAt } from "../promise/kill-at.ts";
import { mountBind, mountDisk, mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { projectRoot, run, shell } from "../support/run.ts";

const steps = ["mkdirat", "move_mount", "umount2", "unlinkat", "?renameat", "?renameat2"];
const mapping = { group: { onDisk: 2000, shown: 3000 } };

async function map(path: string): Promise<void> {
  const root = await openRoot(path);
  await startsAddon()
    .mapMount(root.handle, mapping)
    .finally(() => root.close());
}

/** A process that has loaded the modules, and runs the statement once its input ends. */
async function readyToRun(statement: string) {
  const script = `
    const { startsAddon } = await import("./src/platform/native/starts.ts");
    const { mountAnew } = await import("./src/platform/tree/remount.ts");
    const { openRoot } = await import("./src/platform/tree/root.ts");
    console.log("ready");
    for await (const _ of process.stdin);
    ${statement}`;
  const child = spawn(process.execPath, ["--import", "tsx", "--input-type=module", "-e", script], {
    cwd: projectRoot,
    stdio: ["pipe", "pipe", "inherit"],
  });
  await once(child.stdout, "data");
  return child;
}

describeWith([disk("ext4"), program("strace", "unshare", "nsenter")], "replacing a mount", () => {
  const scratch = useScratch();
  let volume: string;
  beforeAll(() => {
    volume = mountDisk(scratch(), "ext4", { megabytes: 64 });
    shell(volume, "echo hello > file; chgrp 2000 . file");
  });

  /** kubelet's directory with a stage in it, and a shell in the mount namespace of a driver. */
  async function stagedVolume() {
    const kubelet = mountTmpfs(scratch());
    run("mount", "--make-shared", kubelet);
    const [parent, stage, target] = [`${kubelet}/pv`, `${kubelet}/pv/globalmount`, `${kubelet}/target`];
    for (const path of [stage, target]) mkdirSync(path, { recursive: true });
    const driver = spawn("unshare", ["--mount", "--propagation", "unchanged", "sh", "-c", "echo; read _"]);
    onTestFinished(() => void driver.kill());
    await once(driver.stdout, "data");
    const asDriver = (script: string) => run("nsenter", "-t", `${driver.pid}`, "-m", "sh", "-ec", script);
    const mounted = () => shell("/", `grep -o ' ${kubelet}/[^ ]*' /proc/self/mountinfo || true`).trim();
    return { parent, stage, target, asDriver, mounted };
  }

  it.each([
    {
      change: "maps",
      groups: [2000, 3000],
      statement: (path) =>
        `await startsAddon().mapMount((await openRoot("${path}")).handle, ${JSON.stringify(mapping)})`,
    },
    { change: "unmaps", groups: [3000, 2000], statement: (path) => `await mountAnew("${path}", undefined)` },
  ])(
    "leaves the volume for the driver to bind, wherever what $change it is killed",
    async ({ groups, statement }) => {
      const { parent, stage, target, asDriver, mounted } = await stagedVolume();
      const [before, after] = groups;
      let hasLeftMount = false;
      for (let nth = 1, isDone = false; !isDone; nth++) {
        asDriver(`mount --bind ${volume} ${stage}`);
        if (before === 3000) await map(stage);
        const child = await readyToRun(statement(stage));
        const trap = await killAt(child.pid, steps, nth);
        child.stdin.end();
        await once(child, "exit");
        const step = `killed after ${trap.calls.join(", ")}`;
        expect(child.signalCode, step).toBe("SIGKILL");
        await trap.remove();
        isDone = trap.calls.at(-1).startsWith("rename");

        const seen = asDriver(`mount --bind ${stage} ${target}; stat -c %g ${target}/file; umount ${target}`);
        expect(Number(seen), step).toBe(isDone ? after : before);
        hasLeftMount ||= mounted() !== stage;

        expect(await mendMount(stage), step).toBe("mounted");
        expect([readdirSync(parent), mounted()], step).toEqual([["globalmount"], stage]);
        asDriver(`umount ${stage}`);
        expect([mounted(), await mendMount(stage)], step).toEqual(["", "lost"]);
      }
      expect(hasLeftMount).toBe(true);
    },
  );

  it("leaves the old mount, and nothing else, where files lie hidden below it", async () => {
    const { parent, stage, mounted } = await stagedVolume();
    writeFileSync(`${stage}/hidden`, "");
    mountBind(volume, stage);
    await expect(map(stage)).rejects.toMatchObject({ code: "ENOTEMPTY" });
    expect([readdirSync(parent), mounted(), statSync(stage).gid]).toEqual([["globalmount"], stage, 2000]);
    unmount(stage);
    expect(readdirSync(stage)).toEqual(["hidden"]);
  });

  it("never removes an empty volume that is no mount, or is bound onto itself", async () => {
    const path = scratch().dir(volume);
    const { ino } = statSync(path);
    await expect(map(path)).rejects.toMatchObject({ code: "EINVAL" });
    mountBind(path, path);
    await expect(map(path)).rejects.toMatchObject({ code: "EBUSY" });
    unmount(path);
    expect(statSync(path).ino).toBe(ino);
  });

  it("finds a mount lost whose directory has gone too", async () => {
    expect(await mendMount(`${scratch().dir()}/pv/globalmount`)).toBe("lost");
  });
});

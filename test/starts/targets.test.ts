// What drivers really put at a target, and what kubelet really sends.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { lstatSync, mkdirSync, statSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { labelA, labelB } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { labelOf, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { projectRoot, run, shell, until } from "../support/run.ts";
import { jobsAt, modeOf } from "./setup.ts";

describeWith([disk("xfs"), fuse, program("getfattr", "chattr", "unshare")], "a published target", () => {
  const scratch = useScratch();
  let volumes: string;
  let rig: Rig;
  beforeAll(async () => {
    volumes = mountDisk(scratch(), "xfs");
    rig = await startRig(scratch());
  });

  function tree(script = ":") {
    const root = scratch().dir(volumes);
    shell(root, `mkdir -m 700 db; echo data > db/table; echo key > key; chmod 400 key; ${script}`);
    return root;
  }

  async function publishBy(on: Rig, root: string, act: (target: string) => unknown) {
    const usual = on.driver.handlers.publish;
    on.driver.handlers.publish = ({ targetPath }) => {
      mkdirSync(dirname(targetPath), { recursive: true });
      act(targetPath);
    };
    const volume = on.volume(root);
    const reply = await volume.publish().finally(() => Object.assign(on.driver.handlers, { publish: usual }));
    return { ...volume, reply };
  }

  it("with leftovers has them mended at the next start, and nothing else touched", async () => {
    const root = tree("chattr +i key");
    await rig.volume(root).publish();
    expect(markOf(root)).toBe('v3:ownership=leftovers,group=leftovers;group=2000;left=[["key",0,0,256]]');
    // As a database does at its start, and as a pod that runs as root does.
    shell(root, "chown -R 999:999 db; chmod 00700 db; chmod 600 db/table; umask 77; touch own; chgrp 0 own");

    const again = rig.volume(root);
    await again.publish();
    expect(await jobsAt(rig, again.target)).toMatchObject([{ failed: 1, whyNotFaster: "no-head-start" }]);
    run("chattr", "-i", join(root, "key"));
    await rig.volume(root).publish();
    expect(shell(root, "stat -c %a:%g db db/table own key")).toBe("700:999\n600:999\n600:0\n660:2000\n");
    expect(markOf(root)).toBeUndefined();
  });

  it("gives a file that is linked from another claim its group and mode, as kubelet does", async () => {
    const root = tree(`ln key ${scratch().dir(volumes)}/outside`);
    expect((await rig.volume(root).publish()).code).toBe("OK");
    expect([notPreparedFor(root, 2000), markOf(root)]).toEqual([[], undefined]);
  });

  it("is marked when its only wrong entry fails before any write", async () => {
    const root = scratch().dir(volumes);
    shell(root, `touch linked; ln linked ${scratch().dir(volumes)}/outside`);
    const guarded = await startRig(scratch(), { allowOutsideLinks: false });
    expect((await guarded.volume(root).publish()).code).toBe("OK");
    expect([statSync(root).gid, markOf(root)]).toEqual([2000, expect.stringContaining("leftovers")]);
  });

  it("keeps private what its user made private, under keep-private", async () => {
    const careful = await startRig(scratch(), { policy: "always", modes: "keep-private" });
    const root = tree(
      "chown -R 999 . db; chown 0 key; chmod 00700 .; chmod 600 db/table; touch open; chown 999 open",
    );
    await careful.volume(root).publish();
    expect([".", "db", "db/table", "key", "open"].map((name) => modeOf(root, name))).toEqual([
      "2770",
      "700",
      "600",
      "660",
      "664",
    ]);
    expect(shell(root, "find . ! -gid 2000")).toBe("");
  });

  it("that is a symlink gets the group itself, as under kubelet, and is not followed", async () => {
    const root = tree();
    const before = snapshot(root);
    const { target, reply } = await publishBy(rig, root, (path) => symlinkSync(root, path));
    expect([reply.code, lstatSync(target).gid, touchedBetween(before, snapshot(root))]).toEqual([
      "OK",
      2000,
      [],
    ]);
    await until("it is logged", () =>
      rig.daemon.logs().some(({ path, msg }) => path === target && msg.includes("symlink")),
    );
  });

  it("that is a plain directory is prepared", async () => {
    const { target, reply } = await publishBy(rig, "", (path) =>
      shell(dirname(path), "mkdir mount; touch mount/file"),
    );
    expect([reply.code, notPreparedFor(target, 2000)]).toEqual(["OK", []]);
  });

  it("that the driver mounted read-only needs nothing, even under onFailure: fail", async () => {
    const strict = await startRig(scratch(), { onFailure: "fail" });
    const root = tree();
    const { reply } = await publishBy(strict, root, (path) =>
      shell(dirname(path), `mkdir mount; mount --bind -o ro ${root} mount`),
    );
    expect([reply.code, await strict.publishes("not-applicable"), await strict.jobs()]).toEqual([
      "OK",
      1,
      [],
    ]);
  });

  it("whose mount is in another namespace is not called prepared, and is left to kubelet", async () => {
    const blind = await startRig(scratch());
    blind.driver.stop();
    const script = `import("${projectRoot}test/csi/driver.ts").then(({ Driver }) => new Driver().listen("${blind.upstream}")).then(() => console.log())`;
    const driver = spawn("unshare", ["--mount", process.execPath, "--import", "tsx", "-e", script], {
      cwd: projectRoot,
    });
    scratch().defer(() => driver.kill() && once(driver, "exit"));
    await once(driver.stdout, "data");

    const volume = blind.volume(tree());
    expect(await volume.publish()).toMatchObject({
      code: "ABORTED",
      details: expect.stringContaining("mount namespace"),
    });
    expect(statSync(volume.target).gid).toBe(0);
    expect((await blind.call("capabilities")).message.capabilities).toEqual([{ rpc: { type: 2 } }]);
    expect(await blind.daemon.call("GET", "/readyz")).toMatchObject({
      status: 503,
      body: {
        causes: expect.arrayContaining([
          expect.objectContaining({ message: expect.stringMatching(/standing aside.*mount namespace/) }),
        ]),
      },
    });
    await until("it serves again", () => blind.metric("volready_csi_serving"));
    expect((await blind.call("capabilities")).message.capabilities).toContainEqual({ rpc: { type: 6 } });
  });

  it("keeps another pod's label when kubelet publishes again for a running pod", async () => {
    const labelling = await startRig(scratch(), { label: labelA });
    const root = tree();
    const volume = labelling.volume(root);
    await volume.publish();
    shell(root, `setfattr -n security.selinux -v ${labelB} . key`);
    expect((await volume.publish()).code).toBe("OK");
    expect(labelOf(join(root, "key"))).toBe(labelB);
  });

  it("that is held has the driver's last capabilities stand while the driver is away", async () => {
    const own = await startRig(scratch());
    const heard = (await own.call("capabilities")).bytes;
    const mount = await mountFuse(scratch(), { backing: tree() });
    await mount.inject({ ops: ["chown"], error: "hang", path: "key" });
    scratch().defer(() => mount.clear());
    const volume = own.volume(mount.path);
    expect((await volume.publish({ timeoutMs: 3000 })).code).toBe("ABORTED");
    own.driver.stop();
    expect(await own.call("capabilities")).toMatchObject({ code: "OK", bytes: heard });
    expect((await volume.publish()).code).toBe("UNAVAILABLE");
    await mount.clear();
    await volume.unpublish();
    expect((await own.call("capabilities")).code).toBe("UNAVAILABLE");
  });
});

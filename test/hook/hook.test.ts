import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";
import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { beforeAll, expect, it } from "vitest";
import { cliPath, runCli } from "../support/cli.ts";
import { type Daemon, startDaemon } from "../support/daemon.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { labelOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { projectRoot, run, shell, until } from "../support/run.ts";

describeWith([disk("ext4"), program("runc", "busybox", "getfattr", "chattr")], "the hook", () => {
  const scratch = useScratch();
  const shipped = JSON.parse(readFileSync(join(projectRoot, "hooks.d/volready.json"), "utf8"));
  const asked = { "volready/mounts": "/data", "volready/group": "2000" };
  const bind = (source, destination = "/data", ...options) => ({
    destination,
    type: "bind",
    source,
    options: ["rbind", ...options],
  });
  let volumes: string;
  let daemon: Daemon;

  beforeAll(async () => {
    volumes = mountDisk(scratch(), "ext4", { megabytes: 64 });
    daemon = await startDaemon({ allowedPaths: [`${volumes}/*`] });
    scratch().defer(() => daemon.stop());
  });

  function tree(parent = volumes) {
    const root = scratch().dir(parent);
    shell(root, "mkdir -m 700 db; echo old > db/table");
    return root;
  }

  /** Runs a container as user 1000 in group 2000, with the hook placed as the shipped file places it. */
  function runContainer(mounts, annotations) {
    const bundle = scratch().dir();
    shell(bundle, 'mkdir -p rootfs/bin; cp "$(command -v busybox)" rootfs/bin/sh; runc spec');
    const config = JSON.parse(readFileSync(join(bundle, "config.json"), "utf8"));
    Object.assign(config.process, {
      terminal: false,
      rlimits: [],
      user: { uid: 1000, gid: 1000, additionalGids: [2000] },
      args: ["/bin/sh", "-c", "echo new >> /data/db/table && echo written"],
    });
    const args = ["node", cliPath, ...shipped.hook.args.slice(1), "--socket", daemon.socket];
    config.hooks = { [shipped.stages[0]]: [{ path: process.execPath, args }] };
    config.mounts.push(...mounts);
    writeFileSync(join(bundle, "config.json"), JSON.stringify({ ...config, annotations }));
    const runc = [
      "--root",
      join(bundle, "state"),
      "run",
      "--bundle",
      bundle,
      `volready-test-${randomUUID()}`,
    ];
    return promisify(execFile)("runc", runc);
  }

  /** Calls the hook as a runtime would, for what runc cannot do on a host without SELinux. */
  function callHook(config, annotations, socket = daemon.socket, ...flags) {
    const bundle = scratch().dir();
    writeFileSync(join(bundle, "config.json"), JSON.stringify(config));
    const state = { ociVersion: "1.0.2", id: "test", status: "creating", pid: 1, bundle, annotations };
    return runCli(["hook", "--socket", socket, ...flags], { input: JSON.stringify(state) });
  }

  it("lets a container under runc write to a volume that it otherwise could not", async () => {
    const root = tree();
    await expect(runContainer([bind(root)], {})).rejects.toThrow(/Permission denied/);
    expect((await runContainer([bind(root)], asked)).stdout).toBe("written\n");
    expect(readFileSync(join(root, "db/table"), "utf8")).toBe("old\nnew\n");
    expect(notPreparedFor(root, 2000)).toEqual([]);
  });

  it("leaves read-only, unlisted and hidden mounts alone", async () => {
    const [hidden, readOnly, unlisted] = [tree(), tree(), tree()];
    const before = [hidden, readOnly, unlisted].map(snapshot);
    const mounts = [
      bind(hidden),
      bind(tree()),
      bind(readOnly, "/ro", "rw", "ro"),
      bind(unlisted, "/other"),
      { destination: "/tmp", type: "tmpfs", source: "tmpfs" },
    ];
    await runContainer(mounts, { ...asked, "volready/mounts": "/data/, /ro,/tmp" });
    const touched = [hidden, readOnly, unlisted].flatMap((root, at) =>
      touchedBetween(before[at], snapshot(root)),
    );
    expect(touched).toEqual([]);
  });

  it("stops the container when an entry fails, and names it", async () => {
    const root = tree();
    shell(root, "touch frozen; chattr +i frozen");
    await expect(runContainer([bind(root)], asked)).rejects.toThrow(/frozen.*EPERM|EPERM.*frozen/);
    expect(run("cat", join(root, "db/table"))).toBe("old\n");
  });

  it("stops the container for a mount outside allowedPaths", async () => {
    const root = tree(scratch().dir());
    await expect(runContainer([bind(root)], asked)).rejects.toThrow(/outside allowedPaths/);
    expect(statSync(root).gid).toBe(0);
  });

  it("applies the mount label, but not for spc_t", async () => {
    const mountLabel = "system_u:object_r:container_file_t:s0:c1,c2";
    const labelAfter = async (type) => {
      const root = tree();
      const process = { selinuxLabel: `system_u:system_r:${type}:s0:c1,c2` };
      const config = { mounts: [bind(root)], linux: { mountLabel }, process };
      expect((await callHook(config, { "volready/mounts": "/data" })).status).toBe(0);
      return labelOf(join(root, "db/table"));
    };
    expect(await labelAfter("container_t")).toBe(`${mountLabel}\0`);
    expect(await labelAfter("spc_t")).not.toBe(`${mountLabel}\0`);
  });

  it("needs the daemon only for a container that asks", async () => {
    const config = { mounts: [bind(tree())] };
    const nowhere = join(scratch().dir(), "none.sock");
    expect(await callHook(config, {}, nowhere)).toMatchObject({ status: 0, stdout: "", stderr: "" });
    expect(await callHook(config, asked, nowhere)).toMatchObject({
      status: 75,
      stderr: expect.stringContaining("no daemon answers"),
    });
  });

  it("takes an owner, modes and a policy", async () => {
    const root = tree();
    const config = { mounts: [bind(root)] };
    const state = () => run("stat", "-c", "%u:%g %a", join(root, "db")).trim();
    await callHook(config, { ...asked, "volready/owner": "1000", "volready/modes": "keep" });
    expect(state()).toBe("1000:2000 700");
    shell(root, "chmod 2770 .");
    await callHook(config, asked);
    expect(state()).toBe("1000:2000 700");
    await callHook(config, { ...asked, "volready/policy": "always" });
    expect(state()).toBe("1000:2000 2770");
  });

  const logged = (text) =>
    until("the daemon logs it", () => daemon.logs().some(({ problem }) => problem?.includes(text)));

  it.each([
    { "io.container.manager": "cri-o" },
    { "io.container.manager": "libpod", "io.kubernetes.pod.uid": "1" },
    { "io.kubernetes.cri.container-type": "container" },
  ])("acts for a pod with %o only if the operator says so", async (added) => {
    const root = tree();
    const call = (mounts, ...flags) => callHook({ mounts }, { ...asked, ...added }, daemon.socket, ...flags);
    expect([(await call([bind(root)])).status, statSync(root).gid]).toEqual([0, 0]);
    await logged("--kubernetes");
    expect([(await call([bind(root)], "--kubernetes")).status, statSync(root).gid]).toEqual([0, 2000]);
    // The sandbox has the annotations too, and no mounts.
    expect((await call([], "--kubernetes")).status).toBe(0);
  });

  it.each([
    [{ "volready/gruop": "1" }, "did you mean volready/group?"],
    [{ "volready/mounts": undefined, "Volready.mount": "/data" }, "did you mean volready/mounts?"],
    [{ "volready/mounts": undefined }, "volready/mounts: is required"],
    [{ "volready/policy": "allways" }, "did you mean always?"],
    [{ "volready/owner": "postgres" }, "volready/owner must be a number"],
    [{ "volready/group": "wheel" }, "volready/group must be a number"],
    [{ "volready/group": "4294967295" }, "volready/group must be a number"],
    [{ "volready/mounts": "/data,/typo" }, '"/typo", but the container has no mount there'],
  ])("refuses %o before any change", async (annotations, message) => {
    const root = tree();
    const { status, stderr } = await callHook({ mounts: [bind(root)] }, { ...asked, ...annotations });
    expect([status, statSync(root).gid]).toEqual([2, 0]);
    expect(stderr).toContain(message);
    await logged(message);
  });

  it.each([
    ["", "not JSON"],
    ["{}", "bundle"],
    ['{"bundle": "/dev/null"}', "ENOTDIR"],
    [" ".repeat(17 << 20), "larger than 16 MiB"],
  ])("refuses bad state %#", async (input, message) => {
    const { status, stderr } = await runCli(["hook", "--socket", daemon.socket], { input });
    expect(status).toBe(2);
    expect(stderr).toContain(message);
  });
});

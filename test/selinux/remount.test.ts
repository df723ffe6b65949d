// What can be seen without SELinux. test/selinux/node.test.ts changes real contexts.
import { execFileSync } from "node:child_process";
import { closeSync, openSync, readFileSync, statSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { parseMountinfo } from "../../src/platform/tree/mountinfo.ts";
import { mountAnew, whyNoLabelByMount } from "../../src/platform/tree/remount.ts";
import { mountBind, mountDisk, mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, disk, mounts, program, useScratch } from "../support/needs.ts";
import { projectRoot, run, shell } from "../support/run.ts";

const scratch = useScratch();
const label = "system_u:object_r:container_file_t:s0:c1,c2";
const described = (point: string): string =>
  run("findmnt", "-rn", "-o", "SOURCE,FSTYPE,FSROOT,VFS-OPTIONS,FS-OPTIONS,PROPAGATION", "-M", point);
const idOf = (point: string): string => run("findmnt", "-rn", "-o", "ID", "-M", point);

/** Runs a statement in a process of its own, where `remount` is the module. */
function inNode(wrapper: string[], statement: string): string {
  const imports = `const remount = await import("${projectRoot}src/platform/tree/remount.ts");`;
  const [command, ...args] = [...wrapper, process.execPath, "--import", "tsx", "--input-type=module"];
  return execFileSync(command, [...args, "-e", imports + statement], { cwd: projectRoot }).toString();
}

/** Shows group 2000 as 3000. */
const mapGroup = (point: string): string => run("python3", `${import.meta.dirname}/map-mount.py`, point);

describeWith([disk("xfs"), disk("ext4"), disk("btrfs"), program("python3")], "mounting anew", () => {
  function volume(type, mountOptions?: string): string {
    const point = mountDisk(scratch(), type, { mountOptions, megabytes: 300 });
    shell(point, "mkdir 'a b'; echo hello > 'a b/file'; chgrp -R 2000 .");
    return point;
  }

  it.each([
    ["xfs", "nouuid,noatime,nosuid,logbsize=64k"],
    ["ext4", "strictatime,nodev,errors=remount-ro,commit=7"],
    ["btrfs", "noexec,nodiratime,compress=zstd:2"],
  ])("takes the mapping off %s and keeps %s, while another mount is in use", async (type, options) => {
    const point = volume(type, options);
    run("mount", "--make-shared", point);
    const before = described(point);
    mapGroup(point);
    const target = mountBind(point, scratch().dir());
    const held = openSync(`${target}/a b/file`, "r");

    await mountAnew(point, undefined);

    expect(described(point)).toBe(before);
    expect([point, target].map((path) => statSync(`${path}/a b/file`).gid)).toEqual([2000, 3000]);
    closeSync(held);
    for (const path of [target, point]) unmount(path);
    await expect.poll(() => run("losetup", "-j", `${point}.img`), { timeout: 60_000 }).toBe("");
  });

  it.each(["xfs", "ext4", "btrfs"])("keeps a read-only bind of a directory in %s as that", async (type) => {
    const point = mountBind(`${volume(type)}/a b`, scratch().dir(), "ro");
    run("mount", "--make-private", point);
    const before = described(point);
    mapGroup(point);
    await mountAnew(point, undefined);
    expect([described(point), statSync(`${point}/file`).gid]).toEqual([before, 2000]);
  });

  it("keeps the subvolume of btrfs that was mounted", async () => {
    const top = volume("btrfs");
    shell(top, "btrfs -q subvolume create sub; echo inner > sub/file");
    const point = scratch().dir();
    run("mount", "-o", "subvol=sub", run("findmnt", "-no", "SOURCE", top).trim(), point);
    const before = described(point);
    mapGroup(point);
    await mountAnew(point, undefined);
    expect([described(point), readFileSync(`${point}/file`, "utf8")]).toEqual([before, "inner\n"]);
  });

  it("leaves alone a mount that is right, or whose new context the kernel does not take", async () => {
    const point = volume("ext4");
    const before = idOf(point);
    await mountAnew(point, undefined);
    await expect(mountAnew(point, "no such context")).rejects.toMatchObject({ syscall: "fsconfig" });
    expect(idOf(point)).toBe(before);
  });

  it("says what is in the way", async () => {
    const point = volume("ext4");
    await expect(mountAnew(`${point}/a b`, label)).rejects.toThrow("it is not a mount point");
    await expect(mountAnew(mountTmpfs(scratch()), label)).rejects.toThrow("it is on tmpfs");
    const other = mountBind(point, scratch().dir());
    await expect(mountAnew(point, label)).rejects.toThrow(`is also mounted at "${other}"`);
    unmount(other);
    mountTmpfs(scratch(), `${point}/a b`);
    await expect(mountAnew(point, label)).rejects.toThrow("it has mounts below it");
  });

  it("mounts no other disk that has come to bear the device's name", async () => {
    const [point, other] = [volume("ext4"), volume("ext4")];
    const deviceOf = (path: string) => run("findmnt", "-no", "SOURCE", path).trim();
    const [name, target] = [`${scratch().dir()}/disk`, scratch().dir()];
    run("ln", "-s", deviceOf(point), name);
    run("mount", "--no-canonicalize", name, target);
    run("ln", "-sf", deviceOf(other), name);
    mapGroup(target);
    const before = idOf(target);
    await expect(mountAnew(target, undefined)).rejects.toMatchObject({ code: "ENODEV" });
    expect(idOf(target)).toBe(before);
  });
});

describeWith([mounts, program("unshare")], "whether mounts can be mapped", () => {
  const why = (prefix: string) =>
    `console.log((await remount.whyMountsCannotBeMapped(["${prefix}/*"]))?.message ?? "they can")`;
  const after = (script: string) => ["sh", "-c", `${script} && exec "$@"`, "sh"];

  it("names the sysctl that forbids user namespaces", () => {
    const none = after("echo 0 > /proc/sys/user/max_user_namespaces");
    expect(inNode(["unshare", "--user", "--map-root-user", ...none], why("/"))).toMatch(
      /user\.max_user_namespaces/,
    );
  });

  /** Runs a script in a mount namespace of its own, with a copy of all mounts at `root`, inside a shared mount. */
  function belowSharedMount(script: string): string[] {
    const top = scratch().dir();
    const copy = `mount -t tmpfs none ${top}; cd ${top}; mkdir root; mount --rbind / root; mount --make-shared .`;
    return ["unshare", "--mount", "sh", "-ec", `${copy}; ${script}`, "sh"];
  }

  it("refuses in a chroot below a shared mount, where it would unmount the root for others too", () => {
    const chroot = belowSharedMount(`chroot root env -C ${projectRoot} "$@"; mountpoint root`);
    const parent = scratch().dir();
    run("mkdir", `${parent}/.volready-v`);
    mountTmpfs(scratch(), `${parent}/.volready-v`);
    const mend = `const { remountAddon } = await import("${projectRoot}src/platform/native/remount.ts");
      await remountAddon().removeSpareMount("${parent}/v").catch((error) => console.log(error.syscall))`;
    expect(inNode(chroot, mend)).toBe("umount of /\nroot is a mountpoint\n");
  });

  it("takes a container whose root is shared, as the chart's is", () => {
    const pivot = "mount --make-private .; cd root; pivot_root . .; umount -l .; mount --make-rshared /";
    const container = belowSharedMount(`${pivot}; env -C ${projectRoot} "$@"`);
    expect(inNode(container, why("/"))).toBe("they can\n");
  });

  it("takes a slave that is shared too, as under OpenShift's kubens", () => {
    const point = mountTmpfs(scratch());
    run("mount", "--make-shared", point);
    const kubens = ["unshare", "--mount", "--propagation", "slave", ...after(`mount --make-shared ${point}`)];
    expect(inNode(kubens, why(point))).toBe("they can\n");
  });
});

describe("whether a mount can carry a label", () => {
  it.each([
    ["/", "xfs", "rw,seclabel", undefined],
    ["/sub", "btrfs", "rw,seclabel,subvolid=256,subvol=/sub", undefined],
    ["/", "ext4", "rw", "SELinux is off"],
    ["/", "nfs4", "rw,seclabel", "it is on nfs4, and not on XFS, ext4 or btrfs"],
    ["/", "xfs", `rw,context="${label}"`, "its mount has an SELinux context already"],
    ["/", "xfs", "rw,seclabel,defcontext=u:r:t:s0", "its mount has an SELinux context already"],
    ["/claims/a", "xfs", "rw,seclabel", "it is a directory in a filesystem that others may share"],
    ["/", "btrfs", "rw,seclabel", "btrfs needs Linux 6.8 or later for it", "6.1.0-9-amd64"],
  ])("%s of %s with %s: %s", (root, type, options, expected, kernel = "6.12.1") => {
    const [mount] = parseMountinfo(`9 1 8:0 ${root} /v rw shared:1 - ${type} /dev/sda ${options}`);
    expect(whyNoLabelByMount(mount, kernel)).toBe(expected);
  });
});

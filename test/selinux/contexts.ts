// The cases of `mountAnew` that need a kernel with SELinux. They use the disks in `contextDisks`, and no pod.
import { afterEach, expect, it } from "vitest";
import { stress } from "../support/run.ts";
import { type Disk, labelAt, type SelinuxNode, usedAt } from "./node.ts";

const [first, second] = ["s0:c1,c2", "s0:c3,c4"];
const unlabelled = "system_u:object_r:unlabeled_t:s0";
const script = `mkdir sub; echo hello > sub/file; ${usedAt(first)}`;

export const contextDisks: Record<string, Disk> = {
  xfs: { type: "xfs", script },
  ext4: { type: "ext4", script },
};

export function contextCases(nodeOf: () => SelinuxNode): void {
  const shell = (text: string) => nodeOf().shell(text);
  const mount = (disk: string) =>
    shell(`mkdir -p /mnt/v /mnt/other; mount -o nosuid,noatime /dev/disk/${disk} /mnt/v
      chcon -R ${labelAt(first)} /mnt/v`);
  const command = (level: string | undefined, options = {}) =>
    `node /share/mount-anew.cjs /mnt/v '${level ? labelAt(level) : ""}' '${JSON.stringify(options)}'`;
  const failure = (level: string, options?: object) => shell(`! ${command(level, options)} 2>&1`);
  const state = () => shell("findmnt -rn -o SOURCE,OPTIONS,PROPAGATION -M /mnt/v; stat -c '%g %C' /mnt/v");
  const readers = () =>
    shell(`for level in ${first} ${second}; do
      if runcon system_u:system_r:container_t:$level grep -qs hello /mnt/v/sub/file; then echo $level; fi
    done`);
  afterEach(async () => {
    await shell("if mountpoint -q /mnt/v; then umount /mnt/v; fi");
  });

  it.each(stress ? ["xfs", "ext4"] : ["xfs"])(
    "changes who may read %s, and leaves a safe way back",
    async (disk) => {
      await mount(disk);
      const before = await state();
      expect(await readers()).toBe(first);

      await shell(command(second, { subPaths: ["sub", "missing"] }));
      expect(await readers()).toBe(second);
      await shell(command(first));
      expect(await readers()).toBe(first);
      await shell(command(undefined));

      expect(await state()).toBe(before.replace(labelAt(first), unlabelled));
      expect(await shell("stat -c %C /mnt/v/sub /mnt/v/sub/file")).toBe(`${unlabelled}\n${labelAt(first)}`);
    },
  );

  it("frees a superblock that another mount namespace holds", async () => {
    await mount("ext4");
    await shell(`unshare -m sleep 999 & trap "kill $!" EXIT
      until [ "$(< /proc/$!/comm)" = sleep ]; do sleep 0.2; done
      ${command(second)}`);
    expect(await readers()).toBe(second);
  });

  it("puts the mount back, with its mapping and its label, where the superblock cannot be freed", async () => {
    await mount("ext4");
    await shell("python3 /volready/test/selinux/map-mount.py /mnt/v");
    const before = await state();
    const said =
      await shell(`mount --bind /mnt/v /mnt/other; exec 5< /mnt/other/sub/file; umount --lazy /mnt/other
      ! ${command(second, { mapping: { group: { onDisk: 2000, shown: 3000 } } })} 2>&1 5<&-`);
    expect([said, before]).toEqual([
      expect.stringMatching(/fsmount/),
      expect.stringMatching(/idmapped.*\n3000/),
    ]);
    expect(await state()).toBe(before);
  });

  it("puts the mount back where the policy forbids taking the root's label off", async () => {
    await mount("ext4");
    const before = await state();
    const said = await shell(`! runcon system_u:system_r:control_t:s0-s0:c0.c1023 ${command(second)} 2>&1`);
    expect(said).toMatch(/EACCES.*setxattr|setxattr.*(EACCES|denied)/);
    expect([await state(), await readers()]).toEqual([before, first]);
  });

  if (!stress) return;

  it("puts back a mount that is in use, and takes no context that the policy lacks", async () => {
    await mount("xfs");
    const before = await state();
    expect(await shell(`cd /mnt/v; ! ${command(second)} 2>&1`)).toMatch(/fsmount/);
    expect(await failure("s0:c1024")).toMatch(/fsconfig/);
    expect(await state()).toBe(before);
  });

  // The kill comes just before the call. The first fsmount is a trial.
  it.each([
    ["fsmount:when=1", "mounted"],
    ["mknodat", "mounted"],
    ["renameat2", "mounted"],
    ["unlinkat", "lost"],
    ["setxattr", "lost"],
    ["fsmount:when=2", "lost"],
    ["mkdirat", "lost"],
    ["renameat", "lost"],
  ])("leaves no bare directory when it is killed at %s, and the mount is then %s", async (step, state) => {
    await mount("xfs");
    const [call, when = "when=1"] = step.split(":");
    const outcome = await shell(`
      strace -f -o /dev/null -e trace=${call} -e inject=${call}:signal=KILL:${when} ${command(second)} || echo $?
      if [ -d /mnt/v ]; then cat /mnt/v/sub/file; else stat -c %F /mnt/v; fi
      node /share/mount-anew.cjs /mnt/v
      ls -A /mnt | grep volready || true
      if [ -d /mnt/v ]; then umount /mnt/v; else rm /mnt/v; fi
      while [ -e /sys/fs/xfs/$(basename $(readlink /dev/disk/xfs)) ]; do sleep 0.5; done`);
    expect(outcome).toBe(state === "lost" ? "137\nregular empty file\nlost" : "137\nhello\nmounted");
  });
}

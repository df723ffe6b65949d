// The inode scans on Debian's kernel, which has what the host's may lack: quotas, online growth and cgroups of version 2.
import { afterAll, beforeAll, expect, it } from "vitest";
import { Guest, whyNoGuest } from "../guest/guest.ts";
import { imageOf, mountDisk, unmount } from "../support/mounts.ts";
import { describeWith, disk, useScratch } from "../support/needs.ts";
import { shell } from "../support/run.ts";

const manyFiles = 90_000;

describeWith([() => whyNoGuest(), disk("xfs")], "the inode scan in a guest", () => {
  const scratch = useScratch();
  let guest: Guest;
  beforeAll(async () => {
    const large = mountDisk(scratch(), "xfs");
    shell(large, `chgrp 2000 .; chmod 2775 .; umask 002; seq ${manyFiles} | xargs touch; chmod g-w 1?`);
    unmount(large);
    const drive = `file=${imageOf(large)},format=raw,if=virtio,cache=unsafe`;
    guest = await Guest.boot({ disks: [320], qemuArgs: ["-drive", drive] });
  });
  afterAll(() => guest?.stop());

  const always = "volready prepare /mnt --policy always --json --group 2000";
  const notPrepared = "find /mnt ! -gid 2000 -o ! -perm -660";
  const fill = "chgrp -R 2000 /mnt; chmod -R ug+rwXs /mnt; touch /mnt/{1..9}; chmod g+w /mnt/[1-6]";

  it.each([
    ["ext4", "-F -b 4096 -O quota,project,orphan_file -E quotatype=usrquota:grpquota:prjquota", "e2fsck -nf"],
    ["xfs", "-f", "xfs_repair -n"],
  ])("leaves alone the inodes in which %s keeps its quotas", async (type, mkfs, fsck) => {
    await guest.output(
      `mkfs.${type} -q ${mkfs} /dev/vda; mount -o usrquota,grpquota,prjquota /dev/vda /mnt; ${fill}`,
    );
    expect(JSON.parse(await guest.output(always))).toMatchObject({
      strategy: "scanned",
      scanned: Number(await guest.output("find /mnt | wc -l")),
      changed: 3,
    });
    expect(await guest.output(`${notPrepared}; umount /mnt; ${fsck} /dev/vda > /dev/null`)).toBe("");
  });

  it("finds the inodes of block groups that ext4 gained while it was mounted", async () => {
    await guest.output(`
      mkfs.ext4 -qF -b 4096 -g 2048 -N 64 /dev/vda 16M; mount /dev/vda /mnt; ${fill}
      resize2fs /dev/vda; touch /mnt/new-{1..200}`);
    expect(JSON.parse(await guest.output(always))).toMatchObject({ strategy: "scanned", changed: 203 });
    expect(await guest.output(`${notPrepared}; umount /mnt`)).toBe("");
  });

  it("scans more inodes of XFS than fit under memory.max", async () => {
    const output = await guest.output(`
      mount /dev/vdb /mnt; cd /sys/fs/cgroup; echo +memory > cgroup.subtree_control
      mkdir limited; echo 80M > limited/memory.max; echo $$ > limited/cgroup.procs; ${always}`);
    expect(JSON.parse(output)).toMatchObject({ strategy: "scanned", scanned: manyFiles + 1, changed: 10 });
  });

  it("scans XFS through a mapped mount", async () => {
    const script = `
      const addon = require("/volready/build/Release/volready.node");
      addon.openRoot("/", ["mnt"]).then(({ handle }) => addon.mapMount(handle, { group: { onDisk: 2000, shown: 3000 } }))`;
    await guest.output(
      `umount /mnt; mkfs.xfs -qf /dev/vda; mount /dev/vda /mnt; ${fill}; node -e '${script}'`,
    );
    expect(JSON.parse(await guest.output(always.replace("2000", "3000")))).toMatchObject({
      strategy: "scanned",
      changed: 3,
    });
    expect(await guest.output(`${notPrepared.replace("2000", "3000")}; umount /mnt`)).toBe("");
  });
});

import { expect, it } from "vitest";
import { commands, disks, labelA, treesOn } from "../support/engine.ts";
import { mountDisk, mountTmpfs } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { du, snapshot } from "../support/oracle.ts";
import { run, shell, sized } from "../support/run.ts";

const copyAll = "cp -a /usr/share /usr/bin .";
// Directories, symlinks, set-ID files and hard links, but only the smaller plain files.
const copyPart = `find /usr/bin /usr/share -maxdepth 3 \\( ! -type f -o -perm /6000 -o -size -20k -o -links +1 -size -4000k \\) -print0 |
  tar -c --null --no-recursion -T - 2>/dev/null | tar -xp`;

for (const type of disks) {
  describeWith([disk(type), program("getfattr")], `real trees on ${type}`, () => {
    const scratch = useScratch();
    const newTree = treesOn(scratch, type);
    const { prepare, check, usage } = commands(scratch);

    it("prepares a copy of the system's files, measures it as du does, and then skips", {
      timeout: 900_000,
    }, async () => {
      const tree = newTree(sized(copyPart, copyAll));
      const before = snapshot(tree);
      const wishes = ["--group", 2000, "--label", labelA];
      const inodes = new Set([...before.values()].map((entry) => entry.inode)).size;
      expect(inodes).toBeGreaterThan(500);
      expect((await prepare(tree, ...wishes)).json).toMatchObject({
        state: "done",
        scanned: before.size,
        changed: inodes,
        warnings: [],
      });

      const wrong = [...snapshot(tree)].filter(([path, now]) => {
        const { mode, uid, mtime } = before.get(path);
        const added = { d: 0o2770, l: 0 }[now.type] ?? 0o660;
        return (
          now.gid !== 2000 ||
          now.label !== `${labelA}\0` ||
          now.mode !== (mode | added) ||
          now.uid !== uid ||
          now.mtime !== mtime
        );
      });
      expect(wrong.slice(0, 5)).toEqual([]);
      expect((await check(tree, ...wishes)).json.differing).toBe(0);
      expect((await usage(tree)).json).toMatchObject({ method: "walk", ...du(tree) });
      expect((await prepare(tree, ...wishes)).json.state).toBe("skipped");
    });

    it("counts sparse, preallocated and linked files as du does", async () => {
      const outside = newTree("head -c 50000 /dev/zero > shared");
      const tree = newTree(
        `truncate -s 1T sparse; fallocate -l 3M reserved; ln reserved again; ln ${outside}/shared .; ln -s $(printf %0900d 0) long; sync -f .`,
      );
      expect((await usage(tree)).json).toMatchObject(du(tree));
      expect((await usage(`${tree}/reserved`)).json).toMatchObject(du(`${tree}/reserved`));
    });

    it("answers for a whole filesystem from statfs, as df does", async () => {
      const whole = mountDisk(scratch(), type);
      shell(whole, "fallocate -l 5M file; sync -f .");
      const [bytes, inodes] = run("df", "-B1", "--output=used,iused", whole).match(/\d+/g).map(Number);
      expect((await usage(whole)).json).toEqual({ path: whole, method: "statfs", bytes, inodes });
      expect((await usage(whole, "--method", "walk")).json).toMatchObject(du(whole));
      expect((await usage(mountTmpfs(scratch()))).json.method).toBe("walk");
    });
  });
}

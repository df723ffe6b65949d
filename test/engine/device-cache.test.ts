// ext4 writes file data past the cache of its block device. So a block of data that a reader has left in that cache
// goes stale, and a backup that copies the device with a buffered dd gets the old content.
import { readFileSync } from "node:fs";
import { expect, it } from "vitest";
import { commands } from "../support/engine.ts";
import { deviceOf, mountDisk, remountDisk, unmount } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { run, shell } from "../support/run.ts";

/** Takes every free block. The error at its end is expected. */
const fill = (prefix: string) =>
  `(yes ${prefix} | split -b 8k -a 4 -d - ${prefix}) 2>/dev/null || true; sync -f .`;

/** Directories take the holes among the blocks of old files. One of them grows through many holes. */
const age = `
  mkdir files; cd files; ${fill("old")}; rm old*[036]; sync -f .; cd ..
  mkdir wide d{1..200}; seq -f "wide/%0200g" 200 | xargs touch
  chgrp -R 2000 .; chmod -R ug+rw .; find . -type d -exec chmod g+s {} +; chmod g-w files/old00?1`;

const rewrite = `
  cd files
  for file in old*; do printf new 1<> $file; done; ${fill("new")}`;

describeWith(
  [disk("ext4"), program("strace", "fsfreeze")],
  "a buffered copy of an aged ext4's device",
  () => {
    const scratch = useScratch();

    /** How many KiB of the frozen device read differently through its cache. */
    function staleKiB(path: string): number {
      const device = deviceOf(path);
      const copies = scratch().dir();
      run("fsfreeze", "--freeze", path);
      try {
        shell(copies, `dd if=${device} of=buffered bs=1M; dd if=${device} of=direct bs=1M iflag=direct`);
      } finally {
        run("fsfreeze", "--unfreeze", path);
      }
      const differing = "cmp -l buffered direct | awk '{ print int(($1 - 1) / 1024) }' | uniq | wc -l";
      return Number(shell(copies, `set +o pipefail; ${differing}; rm buffered direct`));
    }

    function agedVolume(mkfs: string): string {
      const path = mountDisk(scratch(), "ext4", { megabytes: 24, mkfsArgs: mkfs.split(" ") });
      shell(path, age);
      // The kernel's own read-ahead of inodes runs one block past a full table, whoever walks.
      remountDisk(path, "noinit_itable,inode_readahead_blks=0");
      return path;
    }

    const killedAtAWrite = "strace -f -o /dev/null -e trace=fchownat -e inject=fchownat:signal=KILL:when=20";
    const works = [
      { work: "a scan", group: 2000, prefix: [], ends: { status: 0 } },
      { work: "a walk", group: 3000, prefix: [], ends: { status: 0 } },
      {
        work: "a walk that is killed",
        group: 3000,
        prefix: killedAtAWrite.split(" "),
        ends: { signal: "SIGKILL" },
      },
    ];
    const layouts = ["-b 4096", "-b 4096 -g 1024 -O ^flex_bg"];

    it.each(layouts.flatMap((mkfs) => works.map((each) => ({ mkfs, ...each }))))(
      "is true after $work, when made with $mkfs",
      async ({ mkfs, group, prefix, ends }) => {
        const path = agedVolume(mkfs);
        const cli = commands(scratch, () => ({ prefix }));
        expect(await cli.prepare(path, "--group", group, "--policy", "always")).toMatchObject(ends);
        shell(path, rewrite);
        expect(staleKiB(path)).toBe(0);
        unmount(path);
      },
    );

    // Such a copy is not quite true after kubelet's walk either, so it cannot be the judge here.
    it("gets nothing from volready where a block is smaller than a page", async () => {
      const path = agedVolume("-b 1024");
      const log = `${scratch().dir()}/calls`;
      const prefix = ["strace", "-fo", log, "-P", deviceOf(path)];
      const { json } = await commands(scratch, () => ({ prefix })).prepare(
        path,
        "--group",
        2000,
        "--policy",
        "always",
      );
      expect(json).toMatchObject({ state: "done", whyNotScanned: "small-blocks" });
      const calls = readFileSync(log, "utf8");
      expect(calls).toContain("BLKBSZGET");
      expect(calls).not.toMatch(/read|fadvise|mmap/);
    });

    it("is stale after a reader that takes no such care", () => {
      const path = agedVolume("-b 4096");
      shell(path, `cat ${deviceOf(path)} > /dev/null; ${rewrite}`);
      expect(staleKiB(path)).toBeGreaterThan(0);
    });
  },
);

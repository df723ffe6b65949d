// What each kind of entry ends as, on each set of system calls.
import { closeSync, lstatSync, openSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { expect, it } from "vitest";
import { commands, labelA, routes, treesOn } from "../support/engine.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { labelOf, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell } from "../support/run.ts";

const files = (modes) => `for mode in ${modes}; do install -m $mode /dev/null $mode; done`;
const modesOf = (tree, names) => shell(tree, `stat -c %a ${names} | xargs`).trim();

for (const [route, prefix] of Object.entries(routes)) {
  describeWith(
    [disk("xfs"), program("g++", "getfattr", "setfacl", "setcap", "strace")],
    `with ${route}`,
    () => {
      const scratch = useScratch();
      const newTree = treesOn(scratch, "xfs");
      const { prepare } = commands(scratch, () => ({ prefix: prefix() }));

      it.each([
        ["kubelet", "660 660 4775 2664 6771 2770 3777"],
        ["kubelet-read-only", "440 440 4755 2644 6751 2750 3777"],
        ["keep", "0 400 4755 2644 6711 700 1777"],
      ])("gives the modes that --modes %s stands for", async (modes, expected) => {
        const tree = newTree(`${files("0 400 4755 2644 6711")}; mkdir -m 700 private; mkdir -m 1777 sticky`);
        expect((await prepare(tree, "--group", 2000, "--modes", modes)).json).toMatchObject({
          changed: 8,
          warnings: [],
        });
        expect(modesOf(tree, "0 400 4755 2644 6711 private sticky")).toBe(expected);
      });

      it("drops set-ID bits and capabilities with the owner, but not a directory's setgid", async () => {
        const tree = newTree(`${files("4755 2755 755")}; setcap cap_net_raw+p 755; mkdir -m 2755 dir`);
        await prepare(tree, "--owner", 1000);
        expect(modesOf(tree, "4755 2755 dir")).toBe("755 755 2755");
        expect(shell(tree, "getcap 755; stat -c %u:%g 755")).toBe("1000:0\n");
      });

      it("keeps the capabilities of a file that needs no chown", async () => {
        const tree = newTree(`${files("755")}; chgrp 2000 755; setcap cap_net_raw+p 755`);
        await prepare(tree, "--group", 2000, "--label", labelA);
        expect(shell(tree, "getcap 755; stat -c %a 755")).toMatch(/cap_net_raw.*\n775/);
      });

      it("restores set-ID on a file that others could write only if nobody has it open to write", async () => {
        const tree = newTree(files("4777 4757"));
        const writer = openSync(`${tree}/4757`, "r+");
        const { json } = await prepare(tree, "--group", 2000).finally(() => closeSync(writer));
        expect(json).toMatchObject({ state: "done", warnings: [expect.stringContaining("4757")] });
        expect(modesOf(tree, "4777 4757")).toBe("4777 777");
      });

      it("widens only the mask of an ACL", async () => {
        const tree = newTree(
          `${files("600")}; setfacl -m u:7:r,g::- 600; mkdir dir; setfacl -d -m u:7:rx dir`,
        );
        const defaults = shell(tree, "getfacl -dn dir | grep -v '^#'");
        await prepare(tree, "--group", 2000);
        expect(shell(tree, "getfacl -cnE 600 | xargs")).toBe(
          "user::rw- user:7:r-- group::--- mask::rw- other::---\n",
        );
        expect(shell(tree, "getfacl -dn dir | grep -v '^#'")).toBe(defaults);
      });

      it("changes a symlink itself, and never its target", async () => {
        const outside = newTree("mkdir dir; touch dir/file");
        const tree = newTree(
          `ln -s ${outside}/dir dir; ln -s ${outside}/dir/file file; ln -s loop loop; ln -s gone dangling`,
        );
        const before = snapshot(outside);
        expect((await prepare(tree, "--group", 2000, "--label", labelA)).json).toMatchObject({
          state: "done",
          changed: 5,
        });
        expect(touchedBetween(before, snapshot(outside))).toEqual([]);
        for (const entry of snapshot(tree).values())
          expect(entry).toMatchObject({ gid: 2000, label: `${labelA}\0` });
      });

      it("leaves content, mtime and atime as they were", async () => {
        const tree = newTree(
          "echo data | tee plain setid leased; chmod 4755 setid; chmod 4777 leased; touch -d @1000 *",
        );
        await prepare(tree, "--group", 2000, "--label", labelA);
        expect(shell(tree, "stat -c '%X %Y' * | uniq; cat * | uniq")).toBe("1000 1000\ndata\n");
      });

      it("prepares FIFOs, sockets and devices without opening them", async () => {
        const tree = newTree(
          "mkfifo special-fifo special-setid; chmod 4666 special-setid; mknod special-device c 1 3",
        );
        const server = createServer().listen(`${tree}/special-socket`);
        scratch().defer(() => server.close());
        const log = `${scratch().dir()}/trace`;
        const tracing = ["strace", "-f", "-y", "-o", log, "-e", "trace=open,openat,openat2", ...prefix()];
        const traced = commands(scratch, () => ({ prefix: tracing }));
        expect((await traced.prepare(tree, "--group", 2000, "--label", labelA)).json).toMatchObject({
          state: "done",
          changed: 5,
        });

        const opens = readFileSync(log, "utf8").split("\n");
        expect(opens.filter((line) => line.includes(tree))).not.toEqual([]);
        expect(opens.filter((line) => /open\w*\(.*special-/.test(line) && !line.includes("O_PATH"))).toEqual(
          [],
        );
        expect(modesOf(tree, "special-fifo special-device")).toBe("664 664");
      });

      it("treats a PATH that is a file alone", async () => {
        const tree = newTree("touch file other");
        const result = await prepare(`${tree}/file`, "--group", 2000, "--label", labelA);
        expect(result.json).toMatchObject({ state: "done", scanned: 1, changed: 1 });
        expect(shell(tree, "stat -c '%g %a' . file other")).toBe("0 755\n2000 664\n0 644\n");
        expect(labelOf(`${tree}/file`)).toBe(`${labelA}\0`);
        expect(shell(tree, "getfattr -m trusted file")).toBe("");
      });

      it("guards a PATH that is a file with another name, or a FIFO", async () => {
        const tree = newTree("touch file; ln file other; mkfifo fifo");
        expect((await prepare(`${tree}/file`, "--group", 2000)).status).toBe(1);
        expect(lstatSync(`${tree}/other`).gid).toBe(0);
        expect((await prepare(`${tree}/fifo`, "--group", 2000)).status).toBe(0);
        expect(lstatSync(`${tree}/fifo`).gid).toBe(2000);
      });
    },
  );
}

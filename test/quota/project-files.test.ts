import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import {
  chmodSync,
  existsSync,
  readdirSync,
  readFileSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { ProjectFiles } from "../../src/core/quota/project-files.ts";
import { mountTmpfs } from "../support/mounts.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { shell, until } from "../support/run.ts";

const scratch = useScratch();

function setUp(directory = scratch().dir()) {
  const paths = { projectsFile: join(directory, "projects"), projidFile: join(directory, "projid") };
  const wanted = new Map<number, string>();
  const files = new ProjectFiles(paths, () => wanted);
  const take = () =>
    files.allocate(async (listed) => {
      let id = 1000;
      while (listed.has(id) || wanted.has(id)) id++;
      wanted.set(id, `/ours/${id}`);
    });
  const texts = () => Object.values(paths).map((path) => readFileSync(path, "latin1"));
  return { ...paths, directory, wanted, files, take, texts };
}

describeWith([program("python3", "flock")], "the shared project files", () => {
  it("are not created while there is nothing to list", async () => {
    const { files, directory } = setUp();
    await files.sync();
    expect(readdirSync(directory)).toEqual([]);
  });

  it("keep their bytes and their mode through an addition and a removal", async () => {
    const { files, wanted, take, texts, projectsFile, projidFile, directory } = setUp();
    const before = ["# caf\xe9\r\n1000:/theirs\n\n7:/no/newline", "theirs:1001\n"];
    writeFileSync(projectsFile, before[0], "latin1");
    writeFileSync(projidFile, before[1], "latin1");
    chmodSync(projectsFile, 0o640);

    await take();
    expect(texts()).toEqual([
      "# caf\xe9\r\n1000:/theirs\n\n1002:/ours/1002\n7:/no/newline",
      "theirs:1001\nvolready-1002:1002\n",
    ]);
    wanted.clear();
    await files.sync();
    expect(texts()).toEqual(before);
    expect(statSync(projectsFile).mode & 0o777).toBe(0o640);
    expect(readdirSync(directory)).toEqual(["projects", "projid"]);
  });

  it("get back a line that another writer lost, and lose one that it brought back", async () => {
    const { files, wanted, take, texts, projectsFile } = setUp();
    await take();
    writeFileSync(projectsFile, "");
    await files.sync();
    expect(texts()[0]).toBe("1000:/ours/1000\n");

    wanted.clear();
    files.retire(1000, "/ours/1000");
    await files.sync();
    writeFileSync(projectsFile, "1000:/ours/1000\n");
    await files.sync();
    expect(texts()).toEqual(["", ""]);
  });

  it("are locked projects first, and not written until both locks are had", async () => {
    const { take, texts, projectsFile, projidFile, directory } = setUp();
    const holder = spawn("flock", [projidFile, "sh", "-c", "echo held; cat"]);
    await once(holder.stdout, "data");
    const taken = take();
    const isLocked = () => shell(directory, "flock -n projects true || echo locked");
    await until("projects is locked", () => existsSync(projectsFile) && isLocked());
    expect(texts()).toEqual(["", ""]);
    holder.stdin.end();
    await taken;
    expect(texts()).toEqual(["1000:/ours/1000\n", "volready-1000:1000\n"]);
  });

  it("are not written through a symlink", async () => {
    const { take, projectsFile, directory } = setUp();
    writeFileSync(join(directory, "target"), "kept");
    symlinkSync("target", projectsFile);
    await expect(take()).rejects.toThrow(/ELOOP.*must be plain files/);
    expect(readFileSync(projectsFile, "utf8")).toBe("kept");
  });

  it("give no ID twice beside a process that follows kubelet's protocol", async () => {
    const { wanted, take, texts, projectsFile, projidFile, directory } = setUp();
    await take();
    const stopFile = join(directory, "stop");
    const script = join(import.meta.dirname, "support/kubelet-allocator.py");
    const kubelet = promisify(execFile)("python3", [script, projectsFile, projidFile, "1000", stopFile]);
    try {
      await once(kubelet.child.stdout, "data");
      while (wanted.size < 100 || texts()[0].split("/kubelet/").length < 30) await take();
    } finally {
      writeFileSync(stopFile, "");
    }
    const theirs = (await kubelet).stdout.trim().split("\n").map(Number);

    const all = [...theirs, ...wanted.keys()].sort();
    expect(new Set(all).size).toBe(all.length);
    expect(texts()[0].match(/^\d+/gm).map(Number).sort()).toEqual(all);
    expect(texts()[1].match(/\d+$/gm).map(Number).sort()).toEqual(all);
  });
});

describeWith([mounts], "the shared project files on a full disk", () => {
  it("are left with no half of a line", async () => {
    const { take, texts, directory, projidFile } = setUp(mountTmpfs(scratch(), undefined, "size=4k"));
    const almostAPage = `${"#".repeat(4089)}\n`;
    writeFileSync(projidFile, almostAPage);
    await expect(take()).rejects.toThrow(/ENOSPC/);
    expect(texts()).toEqual(["", almostAPage]);
    expect(readdirSync(directory)).toEqual(["projects", "projid"]);
  });
});

describeWith([mounts], "the shared project files on a read-only filesystem", () => {
  it.each([
    ["", 1000],
    ["echo theirs:1000 > projid; touch projects", 1001],
  ])("are only read, after %j", async (script, first) => {
    const { files, take, wanted, directory } = setUp(mountTmpfs(scratch()));
    shell(directory, `${script}\nmount -o remount,ro .`);
    await take();
    await files.sync();
    await take();
    expect([...wanted.keys()]).toEqual([first, first + 1]);
  });
});

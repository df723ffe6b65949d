// A real CephFS. A node is a client with caches of its own, and a state directory.
import { existsSync, mkdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { prepare, usage } from "../../src/index.ts";
import { Ceph, cephPrograms } from "../support/ceph.ts";
import { startCli } from "../support/cli.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { du, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, sized, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";
import { predict, stateOf } from "./model.ts";

const everyKind = `
  mkdir -p a/b private; echo data > a/file; ln a/file a/b/second; ln -s a/file link; mkfifo fifo
  touch setuid setgid secret private/key; chown -R 70:71 private; chmod -R go= private
  chmod 4755 setuid; chmod 2644 setgid; chmod 400 secret`;

describeWith([fuse, program(...cephPrograms, "getfattr")], "CephFS", () => {
  const scratch = useScratch();
  let ceph: Ceph;
  let volumes = 0;
  beforeAll(async () => {
    ceph = await Ceph.start(scratch());
  });

  /** Runs `work` on a node that has never seen the volume. */
  async function onNewNode<T>(volume: string, work: (path: string, stateDir: string) => T | Promise<T>) {
    const client = await ceph.mount();
    const path = join(client.path, volume);
    if (!existsSync(path)) mkdirSync(path, 0o755);
    const result = await work(path, join(scratch().dir(), "state"));
    await client.unmount();
    return result;
  }

  it("ends as kubelet's rules say, and another node then skips it, and measures it as du does", async () => {
    const volume = `v${++volumes}`;
    const before = await onNewNode(volume, (path) => {
      shell(path, everyKind);
      fillTree(path, sized(3, 50), sized(40, 200));
      return snapshot(path);
    });
    const { written, names } = predict(before, { group: 2000 });
    expect(
      await onNewNode(volume, (path, stateDir) => prepare({ path, group: 2000 }, { stateDir })),
    ).toMatchObject({
      state: "done",
      scanned: names,
      changed: written.size,
      warnings: [],
    });

    await onNewNode(volume, async (path, stateDir) => {
      const after = snapshot(path);
      for (const [name, entry] of before) {
        expect(stateOf(after.get(name)), name).toEqual(stateOf(written.get(entry.inode)));
        expect(after.get(name).mtime, name).toBe(entry.mtime);
      }
      expect((await prepare({ path, group: 2000 }, { stateDir })).state).toBe("skipped");
      expect(await prepare({ path, group: 2000, policy: "always" }, { stateDir })).toMatchObject({
        changed: 0,
      });
      expect(touchedBetween(after, snapshot(path))).toEqual([]);
      expect(await usage({ path, method: "walk" })).toMatchObject(du(path));
    });
  });

  it.each(sized(["SIGKILL"], ["SIGKILL", "SIGTERM"]))(
    "is not skipped by another node after %s has ended a change of group",
    async (signal) => {
      const volume = `v${++volumes}`;
      await onNewNode(volume, async (path, stateDir) => {
        fillTree(path, 1, 100);
        await prepare({ path, group: 2000 }, { stateDir });
        const walk = startCli(["prepare", path, "--group", 3000, "--max-calls-per-second", 20], { stateDir });
        await until("the walk has begun to write", () => statSync(`${path}/d0`).gid === 3000);
        walk.child.kill(signal);
        await walk.finished;
      });

      await onNewNode(volume, async (path, stateDir) => {
        expect([statSync(path).gid, statSync(`${path}/d0`).gid]).toEqual([2000, 3000]);
        expect((await prepare({ path, group: 2000 }, { stateDir })).state).toBe("done");
      });
      await onNewNode(volume, (path) =>
        expect([notPreparedFor(path, 2000), markOf(path)]).toEqual([[], undefined]),
      );
    },
  );
});

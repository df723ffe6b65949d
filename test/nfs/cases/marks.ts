// A node is a mount with caches of its own, and a state directory.
import { randomUUID } from "node:crypto";
import { describe, expect, it } from "vitest";
import { daemonStateDir, type NfsLab, type Version, type Volume, versions } from "../lab.ts";

const neverEnding = "--modes keep --max-calls-per-second 4";
const saying = (words: string) => expect.arrayContaining([expect.stringContaining(words)]);

export default function marks(lab: () => NfsLab): void {
  async function node(volume: Volume, version: Version, stateDir = `/tmp/${randomUUID()}`) {
    const path = await lab().mount(volume, version);
    return {
      path,
      prepare: (group: number, below = "") =>
        lab().library("prepare", { path: path + below, group }, { stateDir }),
      begin: (group: number, flags = "--max-calls-per-second 40") =>
        lab().stoppedMidWalk(volume, path, group, `${flags} --state-dir ${stateDir}`),
    };
  }

  /** As kubelet leaves it for group 2000. */
  const prepared = (): Promise<Volume> =>
    lab().volume(
      "mkdir child; touch child/f{1..100}; chgrp -R 2000 .; chmod 664 child/*; chmod 2775 . child",
    );

  describe.each(versions)("version %s", (version) => {
    const otherVersion = version === "3" ? "4.2" : "3";

    it("a killed job is remembered for a child, its bind mount, and a mount of the other version", async () => {
      const volume = await prepared();
      const first = await node(volume, version, daemonStateDir);
      await (await first.begin(3000, neverEnding)).kill();
      await lab().sh(`chgrp 2000 ${volume.server}/child`);

      const published = await lab().publish(`${first.path}/child`, 2000);
      expect([published.code, await lab().groupsIn(volume.server)]).toEqual(["OK", [2000]]);
      await published.unpublish();
      await lab().sh(`umount ${first.path}`);

      const child = { server: `${volume.server}/child` };
      const children = [
        await node(child, version, daemonStateDir),
        await node(child, otherVersion, daemonStateDir),
      ];
      for (const alone of children) expect((await alone.prepare(2000)).state).toBe("done");
      const neighbour = await node(await prepared(), otherVersion, daemonStateDir);
      expect((await neighbour.prepare(2000)).state).toBe("skipped");

      const remounted = await node(volume, otherVersion, daemonStateDir);
      expect((await remounted.prepare(2000)).state).toBe("done");
      for (const finished of [remounted, ...children]) {
        expect((await finished.prepare(2000)).state).toBe("skipped");
      }
    });

    it("two nodes that set two groups at once are warned, and neither then skips the mixed tree", async () => {
      const volume = await prepared();
      const [slow, quick] = [await node(volume, version), await node(volume, version)];
      const walk = await slow.begin(3000);
      const overtaking = await quick.prepare(4000);
      expect(overtaking).toMatchObject({
        state: "done",
        warnings: saying(version === "3" ? "unseen" : "mixed"),
      });
      expect(await walk.finish()).toMatchObject({ state: "done", warnings: saying("at the same time") });
      expect(await lab().groupsIn(volume.server)).toEqual([3000, 4000]);

      // Only version 4.2 can tell a node that took no part.
      const next = version === "3" ? slow : await node(volume, version);
      expect((await next.prepare(3000)).state).toBe("done");
      expect(await lab().groupsIn(volume.server)).toEqual([3000]);
      expect((await next.prepare(3000)).state).toBe("skipped");
    });

    it("a root's cached attributes are checked with the server", async () => {
      const volume = await lab().volume("touch f");
      const path = await lab().mount(volume, version, { options: "actimeo=3600" });
      expect((await lab().library("prepare", { path, group: 2000 })).state).toBe("done");
      await lab().sh(`stat ${path}; chgrp -R 3000 ${volume.server}`);
      expect(await lab().sh(`stat -c %g ${path}`)).toBe("2000\n");
      expect((await lab().library("prepare", { path, group: 2000 })).state).toBe("done");
      expect(await lab().sh(`stat -c %g ${volume.server}`)).toBe("2000\n");
      expect(await lab().groupsIn(volume.server)).toEqual([2000]);
    });

    it("a volume is not taken for the system directory at which its export has another mount", async () => {
      const [home, volume] = [await lab().volume(), await lab().volume("touch f")];
      const options = "sharecache";
      await lab().mount(home, version, { at: "/srv", options });
      try {
        const path = await lab().mount(volume, version, { options });
        expect(await lab().sh(`stat -c %d /srv ${path} | uniq | wc -l`)).toBe("1\n");
        expect((await lab().library("prepare", { path, group: 2000 })).state).toBe("done");

        const alias = await lab().mount(home, version, { options });
        expect((await lab().library("check", { path: alias, group: 2000 })).error.code).toBe(
          "forbidden-path",
        );
      } finally {
        await lab().sh("umount /srv");
      }
    });
  });

  it("version 4.2 shows other nodes a killed job, even one that was overtaken, and version 3 warns", async () => {
    const volume = await prepared();
    const [killed, other, old] = [
      await node(volume, "4.2"),
      await node(volume, "4.2"),
      await node(volume, "3"),
    ];
    const xattrs = `getfattr -d ${volume.server} 2>/dev/null`;
    const walk = await killed.begin(3000, neverEnding);
    expect(await old.prepare(2000)).toMatchObject({ state: "skipped", warnings: saying("unseen") });
    expect(await other.prepare(2000)).toMatchObject({ state: "done", warnings: saying("another node") });
    expect(await lab().sh(xattrs)).toBe("");

    await walk.resume();
    await lab().sh(`until ${xattrs} | grep -q pending; do sleep 0.2; done`);
    await lab().sh(`until find ${volume.server} -gid 3000 | grep -q .; do sleep 0.2; done`);
    await walk.kill();
    expect((await lab().cli(`doctor ${other.path}`)).result.checks).toContainEqual(
      expect.objectContaining({ name: "mark", status: "warn" }),
    );
    expect(await lab().groupsIn(volume.server)).toEqual([2000, 3000]);
    expect((await other.prepare(2000)).state).toBe("done");
    expect([await lab().groupsIn(volume.server), await lab().sh(xattrs)]).toEqual([[2000], ""]);
    expect(await other.prepare(2000)).toMatchObject({ state: "skipped", warnings: [] });
  });

  it("two nodes that set one group at once leave no mark and no warning", async () => {
    const volume = await prepared();
    const [slow, quick] = [await node(volume, "4.2"), await node(volume, "4.2")];
    const walk = await slow.begin(3000);
    expect(await quick.prepare(3000)).toMatchObject({ state: "done", warnings: [] });
    expect(await walk.finish()).toMatchObject({ state: "done", warnings: [] });
    for (const each of [slow, quick]) expect((await each.prepare(3000)).state).toBe("skipped");
  });
}

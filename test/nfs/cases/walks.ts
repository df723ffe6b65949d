import { describe, expect, it } from "vitest";
import { type NfsLab, versions } from "../lab.ts";

export default function walks(lab: () => NfsLab): void {
  /** Runs `script` on the server as soon as a slow walk has changed the group of anything that `watched` finds. */
  async function prepareAround(fill: string, version, watched: string, script: string) {
    const volume = await lab().volume(fill);
    const path = await lab().mount(volume, version);
    await lab().sh(`cd ${volume.server}
      (until [ -n "$(find ${watched} -gid 2000)" ]; do sleep 0.05; done; ${script}) > /dev/null 2>&1 &`);
    const result = await lab().library(
      "prepare",
      { path, group: 2000 },
      { maxCallsPerSecond: 50, threads: 1 },
    );
    const wrong = await lab().sh(`find ${volume.server} ! -gid 2000 -o ! -perm -660`);
    return { result, wrong, volume };
  }

  describe.each(versions)("version %s", (version) => {
    it("keeps the set-ID bits of a file that its group may write, and waits on no lease", async () => {
      const volume = await lab().volume(
        "for mode in 4775 2777 4755; do echo text > $mode; chmod $mode $mode; done",
      );
      const path = await lab().mount(volume, version);
      // Reading earns a delegation where there are any, and with it the right to a lease.
      await lab().sh(`cat ${path}/*`);
      const { result, operations } = await lab().count(path, () =>
        lab().library("prepare", { path, group: 2000 }),
      );
      expect(result).toMatchObject({ state: "done", changed: 4 });
      expect(result.warnings.join()).not.toMatch(/set-ID/);
      expect(await lab().sh(`cd ${volume.server}; stat -c '%a %g' 4775 2777 4755`)).toBe(
        "4775 2000\n2777 2000\n4775 2000\n",
      );
      expect(operations.OPEN ?? 0).toBe(0);
    });

    it("drops the set-ID bits of a file that a stranger wrote on the server, behind the cache", async () => {
      const volume = await lab().volume("echo text > program; chmod 4777 program");
      const path = await lab().mount(volume, version, { options: "actimeo=600" });
      await lab().sh(`ls -l ${path}; cd ${volume.server}
        setpriv --reuid=4321 --regid=4321 --clear-groups sh -c 'echo planted >> program'`);
      expect((await lab().library("prepare", { path, group: 2000 })).state).toBe("done");
      expect(await lab().sh(`stat -c '%a %g' ${volume.server}/program`)).toBe("777 2000\n");
    });

    it("counts a directory that is deleted on the server while it is walked as vanished", async () => {
      const fill =
        "mkdir -p doomed/a/b stays; touch doomed/a/b/f{1..60} stays/file; mkdir doomed/a/b/d{1..5}";
      const { result, wrong } = await prepareAround(fill, version, "doomed -type f", "rm -r doomed");
      expect({ result, wrong }).toMatchObject({ result: { state: "done", failed: 0 }, wrong: "" });
      expect(result.vanished).toBeGreaterThan(0);
    });

    it("prepares files that are replaced on the server before their turn", async () => {
      // The walk takes files by inode number, so those made last come last.
      const fill = `mkdir -p d ../new-${version}; touch d/f{1..40} ../new-${version}/f{31..40}; chmod 664 d/*`;
      const { result, wrong, volume } = await prepareAround(
        fill,
        version,
        "d -type f",
        `mv ../new-${version}/* d`,
      );
      expect(await lab().sh(`ls ${volume.server}/../new-${version}`)).toBe("");
      expect({ result, wrong }).toMatchObject({ result: { state: "done" }, wrong: "" });
    });

    it("measures a directory of 3,000 names in a few dozen operations", async () => {
      const volume = await lab().volume("mkdir d; cd d; touch f{1..3000}");
      // Attributes last 3 s by default, which an emulated machine may need for the walk itself.
      const path = await lab().mount(volume, version, { options: "actimeo=600" });
      const { result, operations } = await lab().count(path, () =>
        lab().library("usage", { path: `${path}/d` }),
      );
      expect(result).toMatchObject({ method: "walk", inodes: 3001 });
      expect(operations.all).toBeLessThanOrEqual(60);
    });

    it.each([
      ["five directories", "mkdir -p top/d{1..5}; touch top/d{1..5}/f{1..60}"],
      ["the root, which its mark changes", "mkdir top; touch top/f{1..305}"],
    ])("sends little but the two writes for each file, with many workers in %s", async (_, fill) => {
      const volume = await lab().volume(fill);
      const path = await lab().mount(volume, version, { options: "actimeo=600" });
      const { result, operations } = await lab().count(path, () =>
        lab().withRoundTrip(40, () =>
          lab().library("prepare", { path: `${path}/top`, group: 2000 }, { threads: 64 }),
        ),
      );
      expect(result).toMatchObject({ state: "done", changed: 306 });
      expect(operations.all - 2 * 306).toBeLessThanOrEqual(100);
    });

    it.each([
      ["root", "touch file"],
      ["the anonymous user", "touch file; chown -R 65534:65534 ."],
      ["root, and closed to others", "touch file; chmod 700 ."],
    ])("names root squash on a volume owned by %s", async (_, fill) => {
      const path = await lab().mount(
        await lab().volume(`mkdir d; cd d; ${fill}`, { squashed: true }),
        version,
      );
      const answer = await lab().library("prepare", { path: `${path}/d`, group: 2000 });
      const why = answer.cause ?? answer.error.message;
      expect(why).toMatch(/root squash/);
      expect(why).not.toMatch(/run as root|immutable/);
    });
  });
}

// Projects that each release assigned, taken over by this checkout. This needs a kernel with quotas.
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { whyNoGuest } from "../guest/guest.ts";
import { hasHistory, releasedBuild, releasedCommits } from "../packages/released.ts";
import { curl, QuotaNode, socket } from "../quota/support/node.ts";
import { describeWith } from "../support/needs.ts";

describeWith([hasHistory, () => whyNoGuest()], "projects", () => {
  const [limited, halfTagged] = ["/mnt/xfs/limited:1", "/mnt/ext4/half-tagged"];
  const projectFiles = () => node.sh("cat /etc/projects /etc/projid");
  const mark = `getfattr --only-values --absolute-names -n trusted.volready.project ${halfTagged}`;
  let node: QuotaNode;
  let ids: number[];
  let lines: string;

  beforeAll(async () => {
    const mounts = {};
    for (const commit of releasedCommits) mounts[`/${commit}`] = await releasedBuild(commit);
    node = await QuotaNode.boot({ mounts });
  });
  afterAll(() => node?.guest.stop());

  async function upgradeFrom(commit: string): Promise<void> {
    await node.sh(`
      rm -rf /var/lib/volready ${limited} ${halfTagged}
      for tree in ${limited} ${halfTagged}; do mkdir -p $tree/sub; echo text > $tree/sub/file; done
      chattr +i ${halfTagged}/sub/file
      echo 7:/srv/theirs > /etc/projects; echo theirs:7 > /etc/projid
      echo '{socket: ${socket}, allowedPaths: [/mnt]}' > /tmp/released.yaml
      node /${commit}/dist/cli.cjs serve --config /tmp/released.yaml &> /tmp/released.log &
      echo $! > /tmp/pid
      until ${curl} -f http://x/healthz &> /dev/null; do kill -0 $! || { cat /tmp/released.log; exit 1; }; sleep 0.5; done`);
    await node.track(limited, { name: "db", limitBytes: 8 << 20 });
    await node.track(halfTagged);
    ids = [(await node.volume(limited)).projectId, Number((await node.sh(mark)).replace(/^1:/, ""))];
    lines = await projectFiles();
    await node.kill();
    await node.sh(`chattr -i ${halfTagged}/sub/file`);
    await node.start();
  }

  describe.each(releasedCommits)("that %s assigned", (commit) => {
    beforeAll(() => upgradeFrom(commit));
    afterAll(() => node.kill());

    it("keep their ID, name and limit", async () => {
      const volume = { name: "db", method: "quota", projectId: ids[0], limitBytes: 8 << 20 };
      await expect
        .poll(() => node.volume(limited), { timeout: 120_000, interval: 1000 })
        .toMatchObject(volume);
      expect(await node.usage(limited)).toMatchObject(await node.du(limited));
    });

    it("are tagged to the end, under the ID in their mark", async () => {
      await node.until(`! ${mark}`, 120);
      expect(await node.idsIn(halfTagged)).toEqual([ids[1]]);
      expect(await node.usage(halfTagged)).toMatchObject(await node.du(halfTagged));
    });

    it("keep their lines in the project files, and lose them when untracked", async () => {
      for (const id of ids) expect(lines).toContain(`volready-${id}:${id}\n`);
      expect(await projectFiles()).toBe(lines);
      for (const path of [limited, halfTagged]) await node.untrack(path);
      await expect.poll(projectFiles, { timeout: 120_000, interval: 1000 }).toBe("7:/srv/theirs\ntheirs:7\n");
      expect([await node.report("xfs"), await node.report("ext4")]).toEqual([{}, {}]);
    });
  });
});

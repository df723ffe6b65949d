import { describe, expect, it } from "vitest";
import { type NfsLab, versions } from "../lab.ts";

const tree = "mkdir -p a/b; touch f a/f a/b/f; chmod 600 a/f; ln -s f link";

export default function basics(lab: () => NfsLab): void {
  describe.each(versions)("version %s", (version) => {
    it("the CLI gives the server's files kubelet's group and modes, and the next run lists nothing", async () => {
      const volume = await lab().volume(tree);
      const path = await lab().mount(volume, version);
      const first = await lab().count(path, () => lab().cli(`prepare ${path} --group 2000`));
      expect(first.result).toMatchObject({ status: 0, result: { state: "done", changed: 7 } });
      expect(first.operations.SETATTR).toBeGreaterThanOrEqual(7);
      expect(await lab().groupsIn(volume.server)).toEqual([2000]);
      expect(await lab().sh(`cd ${volume.server}; stat -c %a . a/b a/f f`)).toBe("2775\n2775\n660\n664\n");

      const other = await lab().mount(volume, version);
      const again = await lab().count(other, () => lab().library("prepare", { path: other, group: 2000 }));
      expect(again.result.state).toBe("skipped");
      expect(again.operations).toMatchObject({ READDIR: 0, SETATTR: 0 });
    });

    it("the proxy prepares a published volume, and lets the driver unmount it", async () => {
      const volume = await lab().volume(tree);
      const published = await lab().publish(await lab().mount(volume, version), 3000);
      expect(published.code).toBe("OK");
      expect(await lab().groupsIn(volume.server)).toEqual([3000]);
      expect((await published.unpublish()).code).toBe("OK");
    });

    it("under root squash the job fails and changes nothing, and the pod still starts, as under kubelet", async () => {
      const volume = await lab().volume(tree, { squashed: true });
      const path = await lab().mount(volume, version);
      expect((await lab().library("prepare", { path, group: 2000 })).state).toBe("failed");
      expect((await lab().publish(path, 2000)).code).toBe("OK");
      expect(await lab().groupsIn(volume.server)).toEqual([0]);
    });
  });
}

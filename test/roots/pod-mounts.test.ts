import { mkdirSync } from "node:fs";
import { expect, it } from "vitest";
import { resolveDesiredState } from "../../src/core/prepare/desired.ts";
import { Tree } from "../../src/core/prepare/tree.ts";
import { Opener } from "../../src/platform/tree/opener.ts";
import { mountBind, mountTmpfs } from "../support/mounts.ts";
import { describeWith, mounts } from "../support/needs.ts";
import { withScratch } from "../support/scratch.ts";

describeWith([mounts], "a volume that many pods have mounted", () => {
  it("shows every one of them to the plan for another pod", () =>
    withScratch(async (scratch) => {
      const [path, kubelet] = [mountTmpfs(scratch), scratch.dir()];
      const targets = Array.from({ length: 12 }, (_, at) => `pods/${at}/volumes/kubernetes.io~csi/pv/mount`);
      for (const target of targets) {
        mkdirSync(`${kubelet}/${target}`, { recursive: true });
        mountBind(path, `${kubelet}/${target}`);
      }
      const tree = await Tree.open(new Opener(), path, {}, scratch.dir());
      scratch.defer(() => tree.close());
      const { podMounts } = await tree.observe(await resolveDesiredState({ path, group: 2000 }), {
        idmap: "off",
      });
      expect(podMounts.sort()).toEqual(targets.sort());
    }));
});

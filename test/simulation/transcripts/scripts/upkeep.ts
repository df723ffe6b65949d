// What the daemon finds between kubelet's calls, after some have passed it by.
import { codes } from "../../edges/driver.ts";
import { parentOf } from "../../edges/kernel.ts";
import { stagingPath, targetOf } from "../../kubelet.ts";
import * as pods from "../edits.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = ["driver", "disk", "warning", "log", "metric", "record"];

const prepared = { preparedFor: 2000 };
const slow = { node: { msForEachEntry: 40_000 } };

export const scripts: Script[] = [
  [
    "A pod that kubelet has served is put on record, counted, and told what it has missed",
    { ...prepared, csi: { modes: "keep" } },
    async ({ node, kubelet }) => {
      await node.pass(1);
      node.kill();
      await kubelet.run();
      await kubelet.run({ fsGroup: undefined });
      await kubelet.run(pods.noSecurityContext);
      await node.restart();
    },
  ],
  [
    "An owed sweep must then spare every user, and a mapping that the pod has not used is dropped",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs
        .set("pending", "v3:ownership=sweep@1800000000000;users=5;group=2000")
        .set("mapping", "v1:2000>3000");
      node.kill();
      await kubelet.run();
      await node.restart();
    },
  ],
  [
    "So it is for a pod whose publish only passes",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      await kubelet.capabilities();
      await node.reload({ csi: { passthrough: true } });
      node.driver.habits.NodePublishVolume = () => ({ code: codes.unavailable });
      const pod = await kubelet.run({}, { group: "" });
      delete node.driver.habits.NodePublishVolume;
      await kubelet.publish(pod, { group: "" });
    },
  ],
  [
    "A mounted pod is held until its status shows that it runs",
    prepared,
    async ({ node, kubelet }) => {
      node.kill();
      const pod = await kubelet.run({}, { isUnheard: true });
      await node.restart();
      node.show();
      kubelet.start(pod);
      await node.pass(6);
    },
  ],
  [
    "A start before the node's boot does not show that",
    prepared,
    async ({ node, kubelet }) => {
      node.kill();
      const pod = await kubelet.run({}, { isUnheard: true });
      node.noteRunning(Object.assign(pod, { startedAt: node.clock.now - 87_000_000 }));
      await node.restart();
      node.show();
      node.noteRunning(Object.assign(pod, { startedAt: node.clock.now - 86_000_000 }));
      await node.pass(6);
    },
  ],
  [
    "A status that lags behind the pod's directory is not believed",
    prepared,
    async ({ node, kubelet }) => {
      node.kill();
      const pod = await kubelet.run({ policy: "Always" }, { isUnheard: true });
      node.kernel.makeDirectory("/var/lib/kubelet/pods/pod1/containers");
      await node.restart();
      await kubelet.publish(pod);
    },
  ],
  [
    "The walk for a held pod stops when that pod is found running",
    slow,
    async ({ node, kubelet }) => {
      kubelet.start(await kubelet.run());
      await node.pass(60);
    },
  ],
  [
    "A pod goes off the record with its target, and a stage with its mount",
    { ...prepared, csi: { idmap: "group" } },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run({ fsGroup: 3000 });
      await node.pass(1);
      node.say("the target loses its mount");
      node.kernel.mounts.delete(targetOf(pod));
      await node.pass(6);
      node.show();
      node.say("the target is removed");
      node.kernel.remove(targetOf(pod));
      await node.pass(6);
      node.show();
      node.say("the stage loses its mount");
      node.kernel.mounts.delete(stagingPath);
      await node.pass(6);
    },
  ],
  [
    "A held pod stays for as long as kubelet's directory for it",
    {},
    async ({ node, kubelet }) => {
      node.driver.habits.NodePublishVolume = () => ({ code: codes.unavailable });
      const pod = await kubelet.run();
      await node.pass(6);
      node.show();
      node.say("that directory is removed");
      node.kernel.remove(parentOf(targetOf(pod)));
      await node.pass(6);
    },
  ],
  ...[290, 310].map(
    (seconds): Script => [
      "A pod that was turned away is remembered for five minutes",
      prepared,
      async ({ node, kubelet }) => {
        const pod = await kubelet.run({}, { group: "x" });
        node.kernel.remove(parentOf(targetOf(pod)));
        await node.pass(seconds);
        await kubelet.publish(pod);
      },
    ],
  ),
  [
    "But not past a hand-back",
    prepared,
    async ({ node, kubelet }) => {
      const pod = await kubelet.run({}, { group: "x" });
      await node.handBack();
      await node.pass(3);
      await node.attach();
      await kubelet.publish(pod);
    },
  ],
  [
    "A hand-back stops the walk, and the pod's wait begins anew",
    { node: { msForEachEntry: 16_000 } },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      await node.handBack();
      node.show();
      node.setting.msForEachEntry = 40;
      await node.attach();
      await kubelet.publish(pod);
    },
  ],
  ...["deleted", "being deleted"].map(
    (fate): Script => [
      `A held pod that is ${fate} while the daemon is away is unpublished`,
      slow,
      async ({ node, kubelet }) => {
        const pod = await kubelet.run();
        await node.restart();
        await node.pass(6);
        node.say("the pod is deleted, and the driver fails once");
        if (fate === "deleted") node.api.remove(pod.name);
        else node.api.put(pod.name, pod.kind, undefined, true);
        node.driver.habits.NodeUnpublishVolume = () =>
          delete node.driver.habits.NodeUnpublishVolume && { code: codes.internal };
        await node.pass(11);
      },
    ],
  ),
  ...["this daemon has held it", "it has had containers", "the API server is down"].map(
    (cause): Script => [
      `It is not if ${cause}`,
      slow,
      async ({ node, kubelet }) => {
        const pod = await kubelet.run();
        node.api.remove(pod.name);
        if (cause === "it has had containers")
          node.kernel.makeDirectory("/var/lib/kubelet/pods/pod1/containers");
        if (cause === "the API server is down") node.api.trouble("pods", 500);
        if (cause !== "this daemon has held it") await node.restart();
        await node.pass(8);
      },
    ],
  ),
  [
    "Nor if no record says whose it is",
    {},
    async ({ node, kubelet }) => {
      node.kill();
      node.api.remove((await kubelet.run({}, { isUnheard: true })).name);
      await node.restart();
      await node.pass(6);
    },
  ],
  [
    "A pod that was ahead, and whose OK kubelet never heard, is unpublished too",
    { ...prepared, ...slow, csi: { backgroundAfterSeconds: 0 } },
    async ({ node, kubelet }) => {
      await kubelet.capabilities();
      const pod = await node.pod({ policy: "Always" });
      void kubelet.publish(pod);
      while (![...node.kernel.files.values()].some(({ text }) => text.includes('"ahead"')))
        await node.pass(0.001);
      await node.pass(0.001);
      node.setting.msForEachEntry = 40;
      node.api.remove(pod.name);
      await node.restart();
      await node.pass(6);
    },
  ],
];

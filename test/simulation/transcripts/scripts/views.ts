// Mappings and contexts: where the view is set, who waits for it, and what is left when a change fails or is cut short.
import { codes } from "../../edges/driver.ts";
import { parentOf, stateDir } from "../../edges/kernel.ts";
import { stagingPath, targetOf } from "../../kubelet.ts";
import * as pods from "../edits.ts";
import type { Rig } from "../rig.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = ["driver", "disk", "warning", "job", "log", "record"];

const mapped = { csi: { idmap: "group" }, preparedFor: 2000 };
const labelled = {
  csi: { label: "pod", labelBy: "mount" },
  node: { labelBy: "mount" },
  preparedFor: 2000,
} as const;
const withNode = (given, node: object) => ({ ...given, node: { ...given.node, ...node } });
const [newGroup, level] = [{ fsGroup: 3000 }, { level: "s0:c1" }];

/** Publishes the pod, and kills the daemon after that many steps of a change of mount. */
async function killDuringChange({ node, kubelet }, traits: object, steps = 1) {
  const pod = await node.pod(traits);
  const goal = node.kernel.counts.remount + steps;
  void kubelet.publish(pod);
  while (node.kernel.counts.remount < goal) await node.pass(0.001);
  node.kill();
  return pod;
}

function showPlace(node: Rig, path: string): void {
  const { mounts, files, directories } = node.kernel;
  const what = mounts.has(path)
    ? "mounted"
    : files.has(path)
      ? "a placeholder"
      : directories.has(path)
        ? "bare"
        : "missing";
  const hasSpare = [...mounts.keys()].some((each) => each.startsWith(`${parentOf(path)}/.volready`));
  node.say(`  ${path} is ${what}${hasSpare ? ", beside a spare mount" : ""}`);
}

export const scripts: Script[] = [
  [
    "A new group is mapped at the stage, and the mapping lasts until the unstage",
    mapped,
    async ({ node, kubelet }) => {
      const pod = await kubelet.run(newGroup);
      await node.pass(1);
      await kubelet.unpublish(pod);
      node.show();
      node.driver.habits.NodeUnstageVolume = () => ({ code: codes.internal });
      await kubelet.unstage();
      node.show();
      delete node.driver.habits.NodeUnstageVolume;
      await kubelet.unstage();
    },
  ],
  [
    "The next stage gets the last mapping again, and owes no sweep",
    mapped,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      await kubelet.run(newGroup);
      await kubelet.run(newGroup);
    },
  ],
  ["A stage that is right is left alone", mapped, ({ kubelet }) => kubelet.run()],
  [
    "A mount below the staging path is found",
    mapped,
    async ({ node, kubelet }) => {
      const below = `${stagingPath}/volume`;
      node.kernel.makeDirectory(below);
      node.kernel.mountVolume(below);
      node.driver.habits.NodePublishVolume = ({ path }) => {
        node.kernel.makeDirectory(path);
        node.kernel.attach(path, node.kernel.mounts.get(below));
      };
      await kubelet.run(newGroup);
    },
  ],
  ...[mapped, labelled].map(
    (given): Script => [
      "A driver declares that it stages, and mounts only at the target",
      withNode(given, { accessMode: "ReadWriteOncePod" }),
      async ({ node, kubelet }) => {
        node.kernel.makeDirectory(stagingPath);
        node.driver.habits.NodePublishVolume = ({ path }) => {
          node.kernel.makeDirectory(path);
          node.kernel.mountVolume(path);
        };
        await kubelet.run({ ...newGroup, ...level });
      },
    ],
  ),
  [
    "Beside a running pod, a target gets a mapping of its own, which goes with its mount",
    mapped,
    async ({ node, kubelet }) => {
      await kubelet.run();
      const pod = await kubelet.run(newGroup);
      await node.pass(1);
      await kubelet.publish(pod);
      node.say("pod2's target loses its mount");
      node.kernel.mounts.delete(targetOf(pod));
      await kubelet.publish(pod);
    },
  ],
  [
    "Pods that come together each get their own",
    mapped,
    async ({ node, kubelet }) => {
      await kubelet.run();
      const both = [await node.pod(newGroup), await node.pod(newGroup)];
      await Promise.all(both.map((pod) => kubelet.publish(pod)));
    },
  ],
  [
    "A pod must share a running pod's mapping, even once idmap is off",
    withNode(mapped, { stages: false }),
    async ({ node, kubelet }) => {
      const first = await kubelet.run();
      await kubelet.run(newGroup);
      await kubelet.unpublish(first);
      await node.reload({ csi: { idmap: "off" } });
      await kubelet.run({ readOnly: true, ...newGroup });
    },
  ],
  ...[mapped, labelled].map(
    (given): Script => [
      "A kept stage loses its view once the setting is off",
      given,
      async ({ node, kubelet }) => {
        const first = await kubelet.run({ ...newGroup, ...level });
        await node.pass(1);
        await kubelet.unpublish(first);
        await node.reload({ csi: { idmap: "off", label: undefined, labelBy: "walk" } });
        await kubelet.run(newGroup);
      },
    ],
  ),
  [
    "A pod with hostUsers: false waits for the mapped one",
    mapped,
    async ({ node, kubelet }) => {
      const first = await kubelet.run(newGroup);
      const pod = await kubelet.run({ ...newGroup, inUserNamespace: true });
      node.show();
      await kubelet.unpublish(first);
      await kubelet.publish(pod);
    },
  ],
  [
    "group-and-owner samples the tree",
    { ...mapped, csi: { idmap: "group-and-owner" } },
    ({ kubelet }) => kubelet.run({ ...newGroup, user: 1001 }),
  ],
  [
    "It maps no owner if the sample fails",
    { ...mapped, csi: { idmap: "group-and-owner" } },
    async ({ node, kubelet }) => {
      node.addon.fail("sampleOwners", "EIO");
      await kubelet.run({ ...newGroup, user: 1001 });
    },
  ],
  [
    "A mapping that fails is taken back, and tried again only at the next start",
    mapped,
    async ({ node, kubelet }) => {
      node.addon.fail("mapMount", "EPERM");
      await kubelet.unpublish(await kubelet.run(newGroup));
      node.addon.heal();
      await kubelet.run({ fsGroup: 4000 });
    },
  ],
  [
    "A target whose mapping fails has no view of its own",
    mapped,
    async ({ node, kubelet }) => {
      await kubelet.run();
      node.addon.fail("mapMount", "EPERM");
      await kubelet.run(newGroup);
    },
  ],
  [
    "No mapping is made that cannot be put on record",
    mapped,
    async ({ node, kubelet }) => {
      node.kernel.isStateFull = true;
      await kubelet.run(newGroup);
    },
  ],
  [
    "Unless the pod could not otherwise see its group",
    mapped,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      node.kernel.isStateFull = true;
      await kubelet.run({ fsGroup: undefined });
    },
  ],
  [
    "Nor is a context set that cannot be put on record",
    labelled,
    async ({ node, kubelet }) => {
      node.kernel.isStateFull = true;
      await kubelet.run(level);
    },
  ],
  ...[mapped, labelled].map(
    (given): Script => [
      "But a view is taken away all the same",
      given,
      async ({ node, kubelet }) => {
        await kubelet.unpublish(await kubelet.run({ ...newGroup, ...level }));
        node.kernel.isStateFull = true;
        await kubelet.run({ ...newGroup, inUserNamespace: true });
      },
    ],
  ),
  [
    "A process that cannot map says so once, and walks",
    mapped,
    async ({ node, kubelet }) => {
      node.addon.fail("probeMapping", "ENOSYS");
      await node.restart();
      await kubelet.run(newGroup);
    },
  ],
  [
    "That does not keep it from setting a context",
    labelled,
    async ({ node, kubelet }) => {
      node.addon.fail("probeMapping", "ENOSYS");
      await node.restart();
      await kubelet.run(level);
    },
  ],
  ...[mapped, labelled].map(
    (given): Script => [
      "A process whose mounts would not reach kubelet sets no view",
      given,
      async ({ node, kubelet }) => {
        const { kernel } = node;
        const table = kernel.mountinfo.bind(kernel);
        kernel.mountinfo = () => table().replace("shared:1", "master:1");
        await node.restart();
        await kubelet.run({ ...newGroup, ...level });
        node.showPlan(await kubelet.run({ ...newGroup, ...level, ...pods.privileged }));
      },
    ],
  ),
  [
    "A stage that cannot be read stays as it is",
    mapped,
    async ({ node, kubelet }) => {
      node.addon.fail("openRoot", "EIO", { to: 1 });
      await kubelet.run(newGroup);
    },
  ],
  [
    "So does one that a fault of the daemon's own has met",
    mapped,
    async ({ node, kubelet }) => {
      node.addon.meddle("openRoot", async (real) => ({ ...(await real()), facts: undefined }), { to: 1 });
      await kubelet.run(newGroup);
    },
  ],
  [
    "A slow stage is waited for",
    mapped,
    async ({ node, kubelet }) => {
      node.addon.delay("openRoot", 8, { to: 2 });
      await kubelet.run(newGroup);
    },
  ],
  [
    "A pod that is deleted meanwhile gets no view",
    mapped,
    async ({ node, kubelet }) => {
      node.addon.delay("openRoot", 2, { to: 1 });
      await kubelet.overtake(await node.pod(newGroup), 1);
    },
  ],
  [
    "A mount that never shows its mapping is not replaced for good",
    withNode(mapped, { stages: false, accessMode: "ReadWriteOncePod" }),
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      node.addon.meddle("mapMount", async () => {});
      await kubelet.run(newGroup);
    },
  ],
  [
    "A spare that a crash has left goes with the next look",
    mapped,
    async (cast) => {
      await killDuringChange(cast, newGroup);
      showPlace(cast.node, stagingPath);
      cast.node.show();
      await cast.node.restart();
      showPlace(cast.node, stagingPath);
    },
  ],
  [
    "So does one beside a target, and a pod that kubelet has started there has no mapping",
    mapped,
    async (cast) => {
      const { node, kubelet } = cast;
      await kubelet.run();
      const pod = await killDuringChange(cast, newGroup);
      await node.restart();
      showPlace(node, targetOf(pod));
      node.show();
      kubelet.start(pod);
      await node.pass(6);
    },
  ],

  [
    "A pod of another level waits for the one that has the context",
    labelled,
    async ({ kubelet }) => {
      const first = await kubelet.run({ ...level, ...pods.withSubPaths("a/b") });
      const pod = await kubelet.run({ level: "s0:c2" });
      await kubelet.unpublish(first);
      await kubelet.publish(pod);
    },
  ],
  [
    "A mapping and a context go together",
    { ...labelled, csi: { ...labelled.csi, idmap: "group" } },
    async ({ node, kubelet }) => {
      await kubelet.unpublish(await kubelet.run({ ...newGroup, ...level }));
      node.show();
      await kubelet.run({ fsGroup: 4000, ...level });
    },
  ],
  [
    "A context that cannot be set leaves the files to be labelled",
    labelled,
    async ({ node, kubelet }) => {
      node.addon.fail("mountAnew", "EBUSY");
      await kubelet.run(level);
    },
  ],
  [
    "One that cannot be changed holds the pod",
    labelled,
    async ({ node, kubelet }) => {
      await kubelet.unpublish(await kubelet.run(level));
      node.addon.fail("mountAnew", "EBUSY");
      await kubelet.run({ level: "s0:c2" });
    },
  ],
  ...[codes.ok, codes.internal].map(
    (code): Script => [
      `A target that has inherited the wrong context is unpublished, and the driver answers ${code}`,
      labelled,
      async ({ node, kubelet }) => {
        await kubelet.run(level);
        node.addon.fail("openRoot", "EIO", { to: 1 });
        node.driver.habits.NodeUnpublishVolume = () => (code ? { code } : undefined);
        await kubelet.run({ level: "s0:c2" });
      },
    ],
  ),
  [
    "A stage that a crash has lost is staged again by the next publish",
    withNode(labelled, { driverRemembers: true }),
    async (cast) => {
      const pod = await killDuringChange(cast, level);
      showPlace(cast.node, stagingPath);
      await cast.node.restart();
      showPlace(cast.node, stagingPath);
      cast.node.show();
      await cast.kubelet.publish(pod);
    },
  ],
  [
    "So it is after a crash that no record tells of",
    labelled,
    async (cast) => {
      const pod = await killDuringChange(cast, level);
      cast.node.kernel.remove(`${stateDir}/records`);
      await cast.node.restart();
      await cast.kubelet.publish(pod);
    },
  ],
  [
    "The staging directory is made only for a driver that does not make it",
    labelled,
    async (cast) => {
      const { node, kubelet } = cast;
      const pod = await killDuringChange(cast, level);
      await node.restart();
      node.driver.habits.NodeStageVolume = ({ staging }) =>
        node.kernel.exists(staging) ? undefined : { code: codes.internal };
      await kubelet.publish(pod);
    },
  ],
  [
    "No pod is published while the stage stays lost",
    labelled,
    async (cast) => {
      const { node, kubelet } = cast;
      const pod = await killDuringChange(cast, level);
      await node.restart();
      node.driver.habits.NodeStageVolume = () => ({ code: codes.internal });
      await kubelet.publish(pod);
      showPlace(node, stagingPath);
      await node.pass(6);
      node.show();
      node.say("kubelet removes its directories");
      kubelet.forget(pod);
      node.kernel.remove(parentOf(stagingPath));
      await node.pass(6);
    },
  ],
  ...[codes.ok, codes.internal].map(
    (code): Script => [
      `A stage that cannot be put back is staged again at once, and the driver answers ${code}`,
      labelled,
      async ({ node, kubelet }) => {
        const lose = () => {
          node.kernel.mounts.delete(stagingPath);
          node.addon.heal();
          throw new Error("the device has gone");
        };
        node.addon.meddle("mountAnew", () => node.clock.call(lose));
        node.driver.habits.NodeStageVolume = () => (code ? { code } : undefined);
        await kubelet.run(level);
      },
    ],
  ),
  [
    "An unstage takes the placeholder away",
    labelled,
    async (cast) => {
      const { node, kubelet } = cast;
      const pod = await killDuringChange(cast, level);
      node.kernel.remove(`${stateDir}/records`);
      await node.restart();
      kubelet.forget(pod);
      node.driver.habits.NodeUnstageVolume = () => void showPlace(node, stagingPath);
      await kubelet.unstage();
    },
  ],
  ...[false, true].map(
    (isAmiss): Script => [
      `A target that a crash has lost is published anew, ${isAmiss ? "and the driver mounts nothing" : "even by a driver that remembers it"}`,
      withNode(labelled, { stages: false, accessMode: "ReadWriteOncePod", driverRemembers: true }),
      async (cast) => {
        const { node, kubelet } = cast;
        const pod = await killDuringChange(cast, level);
        await node.restart();
        node.driver.habits.NodeUnpublishVolume = () => (isAmiss ? { code: codes.internal } : undefined);
        await kubelet.publish(pod);
        showPlace(node, targetOf(pod));
      },
    ],
  ),
  [
    "A crash before a change of context leaves the former one ours",
    labelled,
    async ({ node, kubelet }) => {
      await kubelet.unpublish(await kubelet.run(level));
      node.addon.delay("mountAnew", 2);
      const pod = await node.pod({ level: "s0:c2" });
      void kubelet.publish(pod);
      await node.pass(1);
      node.addon.fail("mountAnew", "EBUSY");
      await node.restart();
      await kubelet.publish(pod);
    },
  ],
  [
    "A stage that 0.3.0 stored is claimed by its volume",
    mapped,
    async ({ node, kubelet }) => {
      const { kernel } = node;
      const mapping = { group: { onDisk: 2000, shown: 3000 } };
      const stored = {
        version: 1,
        bootId: "boot",
        proxy: "disk.csi.example.com",
        target: stagingPath,
        state: "staged",
        view: { mapping },
      };
      kubelet.stage();
      kernel.mounts.get(stagingPath).mapping = mapping;
      kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      kernel.makeDirectory(`${stateDir}/staged`);
      kernel.files.set(`${stateDir}/staged/old.json`, { text: JSON.stringify(stored) });
      await node.restart();
      await kubelet.run(newGroup);
    },
  ],
  [
    "A mount that no record knows has the root's last mapping",
    mapped,
    async ({ node, kubelet }) => {
      await kubelet.unpublish(await kubelet.run(newGroup));
      node.kernel.remove(`${stateDir}/records`);
      await node.restart();
      await kubelet.run(newGroup);
    },
  ],
  [
    "A pod that kubelet has started on a mapped target keeps that on record",
    mapped,
    async ({ node, kubelet }) => {
      await kubelet.run();
      const pod = await kubelet.run(newGroup, { isUnheard: true });
      await kubelet.unpublish(pod);
      node.setting.msForEachEntry = 40_000;
      node.kernel.volume.xattrs.set("pending", "v3:ownership;group=2000");
      kubelet.start(await kubelet.run(newGroup));
      await node.pass(6);
    },
  ],
  [
    "A kept stage's mapping counts once idmap is off, so the pod waits to be read",
    mapped,
    async ({ node, kubelet }) => {
      await kubelet.run(newGroup);
      await node.reload({ csi: { idmap: "off", policy: "OnRootMismatch" } });
      node.api.trouble("pods", 500);
      await kubelet.run(newGroup);
    },
  ],
  [
    "A kept context serves a privileged pod once the setting is off",
    labelled,
    async ({ node, kubelet }) => {
      await kubelet.run(level);
      await node.reload({ csi: { label: undefined, labelBy: "walk" } });
      await kubelet.run(pods.privileged);
    },
  ],
  [
    "A stage that a crash has left mounted is not staged again",
    mapped,
    async (cast) => {
      const pod = await killDuringChange(cast, newGroup);
      cast.node.addon.delay("removeSpareMount", 1, { to: 1 });
      await cast.node.restart();
      await cast.kubelet.publish(pod);
    },
  ],
  [
    "Nor is such a target unpublished",
    mapped,
    async (cast) => {
      await cast.kubelet.run();
      const pod = await killDuringChange(cast, newGroup);
      await cast.node.restart();
      await cast.kubelet.publish(pod);
    },
  ],
  [
    "With onFailure: fail, a refused label holds the pod only once its stage is mapped",
    { ...mapped, csi: { idmap: "group", label: "pod", onFailure: "fail" }, node: { labelBy: "walk" } },
    async ({ node, kubelet }) => {
      node.addon.meddle("canonicalLabel", () => undefined);
      await kubelet.run({ ...newGroup, level: "malformed" });
    },
  ],
];

// NodePublish and NodeUnpublish: what the driver is asked, what kubelet is answered, and what the pod is told.
import { codes, encode } from "../../edges/driver.ts";
import { stagingPath, targetOf } from "../../kubelet.ts";
import type { Rig } from "../rig.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = ["driver", "warning", "job", "log", "metric", "record"];

const slow = { node: { msForEachEntry: 20_000 } };
const failing = { csi: { onFailure: "fail" } };
const ok = { code: codes.ok, response: Buffer.alloc(0) };
const [aborted, resourceExhausted, deadlineExceeded] = [10, 8, 4];

/** The driver's next answers to `method`. */
function answers(node: Rig, method: string, ...next: number[]): void {
  node.driver.habits[method] = () => (next.length > 0 ? { code: next.shift() } : undefined);
}

function mountsOutOfSight({ driver, kernel }: Rig): void {
  driver.pid = 7;
  driver.habits.NodePublishVolume = ({ path }) => {
    kernel.makeDirectory(path);
    kernel.files.set("/proc/7/mountinfo", { text: `9 1 8:16 / ${path} rw - xfs /dev/sdb rw\n` });
    return ok;
  };
}

export const scripts: Script[] = [
  [
    "A first pod waits for a walk, and the next for none",
    {},
    async ({ node, kubelet }) => {
      await kubelet.capabilities();
      const first = await kubelet.run();
      await kubelet.run();
      node.show();
      await kubelet.unpublish(first);
    },
  ],
  [
    "A pod that needs nothing only passes",
    {},
    async ({ node, kubelet }) => {
      const pod = await kubelet.run({ fsGroup: undefined });
      await kubelet.publish(pod);
      node.show();
      answers(node, "NodePublishVolume", codes.internal);
      await kubelet.run({ fsGroup: undefined });
      await kubelet.unpublish(pod);
    },
  ],
  [
    "A driver that sets groups itself gets the group",
    {},
    async ({ node, kubelet }) => {
      const response = encode("Capabilities", { capabilities: [{ rpc: { type: 6 } }] });
      node.driver.habits.NodeGetCapabilities = () => ({ code: codes.ok, response });
      await kubelet.run();
    },
  ],
  [
    "Nothing is mounted while the driver gives no capabilities",
    {},
    async ({ node, kubelet }) => {
      answers(node, "NodeGetCapabilities", codes.internal, codes.internal);
      await kubelet.capabilities();
      await kubelet.run();
    },
  ],
  [
    "Malformed requests",
    {},
    async ({ kubelet }) => {
      await kubelet.call("publish one byte", "NodePublishVolume", Buffer.from([0xff]));
      await kubelet.call("unpublish no path", "NodeUnpublishVolume", { volumeId: "volume" });
      await kubelet.call("unstage no path", "NodeUnstageVolume", { volumeId: "volume" });
      await kubelet.call("unstage no volume", "NodeUnstageVolume", { path: "/none" });
      for (const name of ["NodeUnpublishVolume", "NodeUnstageVolume"])
        await kubelet.call(`${name} one byte`, name, Buffer.from([0xff]));
    },
  ],
  [
    "After some failures kubelet will unpublish, and so the pod stays on record",
    {},
    async ({ node, kubelet }) => {
      const pod = await node.pod();
      for (const code of [
        aborted,
        codes.unavailable,
        codes.cancelled,
        deadlineExceeded,
        resourceExhausted,
        codes.internal,
      ]) {
        answers(node, "NodePublishVolume", code);
        await kubelet.publish(pod);
        node.show();
      }
    },
  ],
  [
    "A driver that fails after it has mounted must still be asked to unpublish",
    {},
    async ({ node, kubelet }) => {
      node.driver.habits.NodePublishVolume = (_, usual) => usual() && { code: codes.internal };
      await kubelet.run();
    },
  ],
  [
    "A running pod stays on record when its second publish fails",
    {},
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      answers(node, "NodePublishVolume", codes.internal);
      await kubelet.publish(pod);
    },
  ],
  [
    "A long walk is held ever longer, and its pod's wait counts from the first call",
    { node: { msForEachEntry: 50_000 } },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      node.show();
      await kubelet.publish(pod);
      answers(node, "NodePublishVolume", codes.internal);
      await kubelet.publish(pod);
      await kubelet.publish(pod);
    },
  ],
  [
    "While a publish is held, a silent driver's last capabilities stand, also after a restart",
    slow,
    async ({ node, kubelet }) => {
      await kubelet.capabilities();
      const pod = await kubelet.run();
      answers(node, "NodeGetCapabilities", codes.unavailable, codes.unavailable);
      await kubelet.capabilities();
      await node.restart();
      await kubelet.capabilities();
      await kubelet.publish(pod);
      await kubelet.publish(pod);
      answers(node, "NodeGetCapabilities", codes.unavailable);
      await kubelet.capabilities();
    },
  ],
  [
    "An unpublish stops the walk before the driver is asked",
    slow,
    async ({ node, kubelet }) => {
      node.setting.msForEachEntry = 2000;
      await kubelet.overtake(await node.pod(), 1);
    },
  ],
  [
    "An unpublish overtakes a publish that is at the driver",
    { node: { msForDriver: 1000 } },
    async ({ node, kubelet }) => {
      await kubelet.overtake(await node.pod(), 0.5);
    },
  ],
  [
    "An unpublish overtakes the retry of a held publish",
    slow,
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      node.setting.msForDriver = 1000;
      const publish = kubelet.publish(pod);
      await node.pass(0.5);
      await Promise.all([kubelet.unpublish(pod), publish]);
    },
  ],
  [
    "A disk is not unmounted under a walk that hangs",
    { node: { msForEachEntry: 100_000 } },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      await kubelet.unpublish(pod);
      await kubelet.unpublish(pod);
      await node.pass(6);
    },
  ],
  [
    "A target that no record knows is unpublished all the same",
    {},
    async ({ node, kubelet }) => {
      await kubelet.run();
      await kubelet.unpublish(await node.pod());
    },
  ],
  [
    "A try without the group stops the walk of the one before",
    slow,
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      await kubelet.publish(pod, { group: "" });
      await node.pass(10);
    },
  ],
  [
    "A publish without a group only passes after a reload to passthrough",
    slow,
    async ({ node, kubelet }) => {
      await kubelet.capabilities();
      const pod = await kubelet.run();
      await kubelet.capabilities();
      await node.reload({ csi: { passthrough: true } });
      await kubelet.publish(pod, { group: "" });
      node.showPlan(pod);
      await node.pass(10);
    },
  ],
  [
    "A running pod keeps its plan when its publish only passes",
    {},
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      await kubelet.capabilities();
      await node.reload({ csi: { passthrough: true } });
      await kubelet.publish(pod, { group: "" });
      await kubelet.publish(pod, { isBlock: true });
      node.showPlan(pod);
    },
  ],
  [
    "A second publish needs no API server, unless its group has changed",
    {},
    async ({ node, kubelet }) => {
      const pod = await kubelet.run({ policy: "Always" });
      node.api.trouble("pods", 500);
      await node.restart();
      await kubelet.publish(pod);
      await kubelet.publish(pod, { group: "3000" });
    },
  ],
  [
    "A pod that kubelet has served runs, as its status shows",
    { preparedFor: 2000 },
    async ({ node, kubelet }) => {
      node.kill();
      const pod = await kubelet.run({ policy: "Always" }, { volumeId: "unknown" });
      node.kernel.files.clear();
      await node.restart();
      await kubelet.publish(pod);
    },
  ],
  ...[2000, 3000].map(
    (preparedFor): Script => [
      "Without a cluster, a mounted pod is taken to run if the root has its group",
      { hasNoCluster: true, preparedFor },
      async ({ node, kubelet }) => {
        node.kill();
        const pod = await kubelet.run();
        await node.restart();
        await kubelet.publish(pod);
      },
    ],
  ),
  [
    "But not if it was held when the daemon died",
    { hasNoCluster: true, csi: { policy: "Always" }, preparedFor: 2000, ...slow },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      node.setting.msForEachEntry = 40;
      await node.restart();
      await kubelet.publish(pod);
    },
  ],
  [
    "A pod that passed without a group has not run, if its status says so",
    { preparedFor: 2000 },
    async ({ kubelet }) => {
      const pod = await kubelet.run({}, { group: "", isUnheard: true });
      await kubelet.publish(pod);
    },
  ],
  [
    "Where no status tells, it runs if kubelet has made its containers",
    { hasNoCluster: true },
    async ({ kubelet }) => {
      await kubelet.publish(await kubelet.run({}, { group: "" }));
    },
  ],
  ...[0, 2000].map(
    (preparedFor): Script => [
      "Or else if kubelet's own walk has reached the root",
      { hasNoCluster: true, preparedFor },
      async ({ kubelet }) => {
        await kubelet.publish(await kubelet.run({}, { group: "", isUnheard: true }));
      },
    ],
  ),
  [
    "A target is on record once, whatever its volume and spelling",
    { config: { allowedPaths: ["/*/lib/kubelet/pods/*/volumes/*/*"] } },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run({}, { volumeId: "earlier" });
      await kubelet.publish(pod);
      node.show();
      await kubelet.publish(pod, { path: targetOf(pod).replace("/var", "/srv") });
    },
  ],
  [
    "Equal pods that come together share one job",
    {},
    async ({ node, kubelet }) => {
      const pods = [await node.pod(), await node.pod(), await node.pod({ user: 1001 })];
      await Promise.all(pods.map((pod) => kubelet.publish(pod)));
    },
  ],
  ...[0, 1].map(
    (at): Script => [
      "One of them is deleted meanwhile",
      { node: { msForEachEntry: 1000 } },
      async ({ node, kubelet }) => {
        const pods = [await node.pod(), await node.pod()];
        const publishes = pods.map((pod) => kubelet.publish(pod));
        await node.pass(0.5);
        await Promise.all([kubelet.unpublish(pods[at]), ...publishes]);
      },
    ],
  ),
  [
    "With policy Always, a pod joins no walk that has begun behind a running one",
    { preparedFor: 2000, node: { msForEachEntry: 1000 } },
    async ({ node, kubelet }) => {
      await kubelet.run();
      const second = kubelet.run({ policy: "Always" });
      await node.pass(0.5);
      await Promise.all([second, kubelet.run({ policy: "Always" })]);
    },
  ],
  [
    "It does where no pod runs",
    { preparedFor: 2000, node: { msForEachEntry: 1000 } },
    async ({ node, kubelet }) => {
      const first = kubelet.run({ policy: "Always" });
      await node.pass(0.5);
      await Promise.all([first, kubelet.run({ policy: "Always" })]);
    },
  ],
  [
    "A pod whose root is right overtakes another's walk, which then begins again",
    { preparedFor: 2000, node: { msForEachEntry: 3000 } },
    async ({ node, kubelet }) => {
      const first = kubelet.run({ policy: "Always" });
      await node.pass(0.5);
      await kubelet.run();
      await Promise.all([first, kubelet.run()]);
    },
  ],
  [
    "It waits for a walk that ends within a second",
    { preparedFor: 2000, node: { msForEachEntry: 400 } },
    async ({ node, kubelet }) => {
      const first = kubelet.run({ policy: "Always" });
      await node.pass(0.3);
      await Promise.all([first, kubelet.run()]);
    },
  ],
  [
    "A pod of another group locks the running one out",
    {},
    async ({ kubelet }) => {
      await kubelet.run();
      await kubelet.run({ fsGroup: 3000 });
    },
  ],
  [
    "A driver that mounts read-only leaves nothing to do",
    { csi: { track: true } },
    async ({ node, kubelet }) => {
      node.driver.habits.NodePublishVolume = ({ path }, usual) => {
        usual();
        node.kernel.mounts.get(path).isReadOnly = true;
      };
      node.showPlan(await kubelet.run());
    },
  ],
  [
    "A symlink gets the group, and nothing behind it does",
    { csi: { track: true } },
    async ({ node, kubelet }) => {
      node.driver.habits.NodePublishVolume = ({ path }) =>
        node.kernel.files.set(path, { text: stagingPath, isSymlink: true }) && ok;
      for (const fsGroup of [2000, undefined]) {
        const { uid, gid } = node.kernel.files.get(targetOf(await kubelet.run({ fsGroup })));
        node.say(`  the link is given to ${uid}:${gid}`);
      }
    },
  ],
  [
    "Mounts that are out of sight hold the pod, and the proxy stands aside at once",
    {},
    async ({ node, kubelet }) => {
      mountsOutOfSight(node);
      await kubelet.run();
      await kubelet.capabilities();
    },
  ],
  ...[{ track: true }, { label: "system_u:object_r:container_file_t:s0" }, { backgroundAfterSeconds: 0 }].map(
    (csi): Script => [
      "They hold no pod that has no fsGroup",
      { csi },
      async ({ node, kubelet }) => {
        mountsOutOfSight(node);
        await kubelet.run({ fsGroup: undefined });
      },
    ],
  ),
  ...[{}, failing].flatMap((given): Script[] => [
    [
      "An entry cannot be changed",
      given,
      async ({ node, kubelet }) => {
        node.file.isImmutable = true;
        await kubelet.run();
      },
    ],
    ...["ENOENT", "EIO"].map(
      (code): Script => [
        `The target cannot be opened: ${code}`,
        given,
        async ({ node, kubelet }) => {
          node.addon.fail("openRoot", code);
          await kubelet.run();
        },
      ],
    ),
    [
      "The label is refused",
      { csi: { ...given.csi, label: "pod" }, node: { labelBy: "walk" } },
      async ({ node, kubelet }) => {
        node.addon.meddle("canonicalLabel", () => undefined);
        await kubelet.run({ level: "malformed" });
      },
    ],
    [
      "A bad annotation is not mended in 30 s",
      { csi: { ...given.csi, allowAttributes: ["modes"] } },
      async ({ node, kubelet }) => {
        node.api.claim("claim", { annotations: { "volready/modes": "wide" } });
        const pod = await kubelet.run();
        for (const seconds of [15, 16]) {
          await node.pass(seconds);
          await kubelet.publish(pod);
        }
        await kubelet.capabilities();
      },
    ],
  ]),
  [
    "A pod waits while a directory cannot be listed, as under kubelet",
    {},
    async ({ node, kubelet }) => {
      node.directory.failingListings = 2;
      await kubelet.publish(await kubelet.run());
    },
  ],
  [
    "A pod waits for a mount that does not answer",
    {},
    async ({ node, kubelet }) => {
      node.addon.delay("openRoot", 70, { to: 1 });
      await kubelet.publish(await kubelet.run());
    },
  ],
  [
    "A slow mount is not opened again and again",
    {},
    async ({ node, kubelet }) => {
      node.addon.delay("openRoot", 8);
      await kubelet.run();
    },
  ],
  [
    "A pod waits while another process writes to its tree",
    {},
    async ({ node, kubelet }) => {
      kubelet.stage();
      const other = Object.assign(node.kernel.open(stagingPath), { isLocked: true });
      const pod = await kubelet.run();
      node.kernel.handles.delete(other);
      await kubelet.publish(pod);
    },
  ],
  [
    "A cancelled job holds its pod, and the proxy stands aside if that lasts",
    slow,
    async ({ node, kubelet }) => {
      node.setting.msForEachEntry = 4000;
      const pod = await node.pod();
      for (let tries = 0; tries < 5; tries++) {
        const publish = kubelet.publish(pod);
        await node.pass(0.5);
        node.daemon.services.jobs.unfinished()[0].cancel(new Error("somebody has cancelled it"));
        await publish;
        await node.pass(4);
      }
      await kubelet.capabilities();
    },
  ],
  [
    "A daemon that is stopping holds the pod",
    {},
    async ({ node, kubelet }) => {
      await node.daemon.services.jobs.stop();
      await kubelet.run();
    },
  ],
  [
    "Refusals that last 30 s make the proxy stand aside",
    { config: { allowedPaths: [] } },
    async ({ node, kubelet }) => {
      const pod = await kubelet.run();
      for (const seconds of [4, 9, 18]) {
        await node.pass(seconds);
        await kubelet.publish(pod);
      }
      await kubelet.capabilities();
      await kubelet.publish(pod, { group: "" });
    },
  ],
  [
    "So do pods that the API server does not list",
    {},
    async ({ node, kubelet }) => {
      const pod = await node.pod();
      node.api.remove(pod.name);
      for (const seconds of [0.1, 4, 9, 18]) {
        await node.pass(seconds);
        await kubelet.publish(pod);
      }
      await kubelet.capabilities();
    },
  ],
  [
    "A volume is tagged before its first pod starts, and not behind it",
    { csi: { limit: "size" }, node: { storage: "directory" } },
    async ({ kubelet }) => {
      const pod = await kubelet.run({ fsGroup: undefined });
      await kubelet.publish(pod);
      await kubelet.unpublish(pod);
    },
  ],
  [
    "A volume that a pod runs on is not tagged",
    { node: { storage: "directory" } },
    async ({ node, kubelet }) => {
      await kubelet.run();
      await node.reload({ csi: { limit: "size" } });
      await kubelet.run();
    },
  ],
  [
    "Tracking that fails does not cost the pod its group",
    { csi: { track: true }, node: { storage: "directory" } },
    async ({ node, kubelet }) => {
      node.addon.fail("projectFacts", "EIO", { to: 1 });
      await kubelet.run();
    },
  ],
  [
    "An unpublish stops the tagging",
    { csi: { track: true }, node: { storage: "directory", msForEachEntry: 20_000 } },
    async ({ kubelet }) => {
      await kubelet.unpublish(await kubelet.run());
    },
  ],
  [
    "So does a hand-back",
    { csi: { track: true }, node: { storage: "directory", msForEachEntry: 2000 } },
    async ({ node, kubelet }) => {
      const publish = kubelet.run();
      await node.pass(1);
      await Promise.all([node.handBack(), publish]);
      await node.pass(20);
    },
  ],
  [
    "A label that is refused holds no pod that has no fsGroup",
    { csi: { label: "pod" }, node: { labelBy: "walk" } },
    async ({ node, kubelet }) => {
      node.addon.meddle("canonicalLabel", () => undefined);
      await kubelet.run({ level: "malformed", fsGroup: undefined });
    },
  ],
  ["onFailure: fail holds no pod whose walk succeeds", failing, ({ kubelet }) => kubelet.run()],
  [
    "A fault of the daemon's own is answered as such",
    {},
    async ({ node, kubelet }) => {
      node.daemon.services.allowedPaths.admit = undefined;
      await kubelet.run();
    },
  ],
  [
    "Without a cluster no claim is missed, and a mounted pod that has no fsGroup runs",
    { hasNoCluster: true, csi: { track: true, allowAttributes: ["modes", "track"] } },
    async ({ node, kubelet }) => {
      node.kill();
      const pod = await kubelet.run({ fsGroup: undefined });
      await node.restart();
      await kubelet.publish(pod);
    },
  ],
  [
    "A silent driver's last capabilities do not stand while no publish is held",
    {},
    async ({ node, kubelet }) => {
      await kubelet.capabilities();
      await kubelet.run({ fsGroup: undefined });
      answers(node, "NodeGetCapabilities", codes.unavailable);
      await kubelet.capabilities();
    },
  ],
  [
    "A pod is told that its mount has not answered",
    {},
    async ({ node, kubelet }) => {
      node.addon.delay("openRoot", 200);
      const pod = await kubelet.run();
      await kubelet.publish(pod);
    },
  ],
  [
    "Tracking waits for a slow mount too",
    { csi: { track: true }, node: { storage: "directory" } },
    async ({ node, kubelet }) => {
      node.addon.delay("openRoot", 8, { from: 2, to: 2 });
      await kubelet.run({ fsGroup: undefined });
    },
  ],
  [
    "Nothing is tagged while a sweep is owed",
    { csi: { limit: "size" }, node: { storage: "directory" }, preparedFor: 2000 },
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("pending", "v3:ownership=sweep@1800000000000;users=1000;group=2000");
      await kubelet.run();
    },
  ],
  [
    "A pod that overtakes a walk which knows of running pods lets it go on",
    { preparedFor: 2000, node: { msForEachEntry: 3000 } },
    async ({ node, kubelet }) => {
      await kubelet.run();
      const second = kubelet.run({ policy: "Always" });
      await node.pass(0.5);
      await Promise.all([second, kubelet.run()]);
    },
  ],
  [
    "A pod overtakes no walk of another volume, even on the same tree",
    { preparedFor: 2000, node: { msForEachEntry: 1000 } },
    async ({ node, kubelet }) => {
      const first = kubelet.run({ policy: "Always" });
      await node.pass(0.2);
      await Promise.all([first, kubelet.run({}, { volumeId: "other" })]);
    },
  ],
  [
    "A publish may come while its target is being unpublished",
    { node: { msForDriver: 1000 } },
    async ({ node, kubelet }) => {
      node.driver.habits.NodePublishVolume = () => ({ code: codes.unavailable });
      const pod = await kubelet.run();
      delete node.driver.habits.NodePublishVolume;
      const unpublish = kubelet.call("unpublish pod1", "NodeUnpublishVolume", {
        volumeId: "volume",
        path: targetOf(pod),
      });
      await node.pass(0.5);
      await Promise.all([unpublish, kubelet.publish(pod)]);
    },
  ],
  [
    "A volume that cannot be let go of is unpublished all the same",
    {},
    async ({ node, kubelet }) => {
      const pod = await kubelet.run({ fsGroup: undefined });
      node.addon.fail("resolveLinks", "EIO");
      await kubelet.unpublish(pod);
    },
  ],
];

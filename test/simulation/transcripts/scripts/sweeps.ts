// Pods that start ahead of their walk, and what becomes of the sweep behind them.
import type { Rig } from "../rig.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = [
  "disk",
  "event",
  "warning",
  "job",
  "log",
  "record",
  "volume",
];

const ahead = (backgroundAfterSeconds: number, csi?: object, node?: object) => ({
  csi: { backgroundAfterSeconds, ...csi },
  node: { msForEachEntry: 2000, ...node },
  preparedFor: 2000,
});
const always = { policy: "Always" } as const;
const labelling = ahead(0, { label: "pod" }, { labelBy: "walk" });
const label = "system_u:object_r:container_file_t:s0:c1";

const owesSweep = ({ kernel }: Rig) =>
  kernel.volume.xattrs.set("pending", "v3:ownership=sweep@1800000000000;users=1000;group=2000");

export const scripts: Script[] = [
  [
    "A walk that ends within half the head start writes no mark",
    ahead(10),
    ({ kubelet }) => kubelet.run(always),
  ],
  [
    "One that ends later, but within the head start, is no sweep either",
    ahead(6),
    ({ kubelet }) => kubelet.run(always),
  ],
  [
    "Otherwise the pod starts when the head start is over",
    ahead(3),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      node.show();
      await node.pass(2);
    },
  ],
  [
    "The sweep spares what the pod has done since, and tells of a wrong group",
    ahead(1),
    async ({ node, kubelet }) => {
      node.directory.gid = 0;
      node.kernel.volume.add(node.kernel.volume.root, { isDirectory: false, uid: 1000, gid: 0, mode: 0o664 });
      Object.assign(node.file, { uid: 1000 });
      await kubelet.run(always);
      node.say("the pod makes its file 644");
      node.kernel.volume.change(node.file, { mode: 0o644 });
      await node.pass(6);
    },
  ],
  [
    "A wrong group within the head start holds the pod",
    ahead(3),
    async ({ node, kubelet }) => {
      node.file.gid = 0;
      await kubelet.run(always);
    },
  ],
  [
    "The root gets its bits back before the pod starts",
    ahead(0),
    async ({ node, kubelet }) => {
      node.kernel.volume.root.mode = 0o755;
      await kubelet.run();
      await node.pass(5);
    },
  ],
  ...["addModeBits", "setMark"].map(
    (call): Script => [
      `If ${call} fails, the pod waits`,
      ahead(0),
      async ({ node, kubelet }) => {
        node.kernel.volume.root.mode = 0o755;
        node.kernel.isStateFull = call === "setMark";
        node.addon.fail(call, "ENOSPC");
        await kubelet.run();
      },
    ],
  ),
  [
    "No pod starts ahead of a walk that has no mark",
    ahead(0, {}, { storage: "no xattrs" }),
    async ({ node, kubelet }) => {
      node.kernel.isStateFull = true;
      await kubelet.run(always);
    },
  ],
  [
    "Nor if its start cannot be put on record",
    ahead(0),
    async ({ node, kubelet }) => {
      node.kernel.isStateFull = true;
      await kubelet.run(always);
      node.kernel.isStateFull = false;
      await kubelet.run();
    },
  ],
  [
    "Times are those of the storage's own clock",
    ahead(0, {}, { storage: "no xattrs" }),
    async ({ node, kubelet }) => {
      node.addon.meddle("addModeBits", async (real) => (await real()) + 100_000);
      await kubelet.run(always);
      await node.pass(5);
    },
  ],
  [
    "An unpublish within the head start starts no pod",
    ahead(3),
    async ({ node, kubelet }) => {
      await kubelet.overtake(await node.pod(always), 2.5);
    },
  ],
  [
    "A sweep whose pod has gone is owed to the next start",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.unpublish(await kubelet.run(always));
      node.show();
      await kubelet.run({ user: 1001 });
      await node.pass(5);
    },
  ],
  [
    "An equal pod joins the sweep, and keeps it going when the first has gone",
    ahead(0),
    async ({ node, kubelet }) => {
      owesSweep(node);
      const first = await kubelet.run();
      await kubelet.run();
      node.show();
      await kubelet.unpublish(first);
      await node.pass(5);
    },
  ],
  [
    "It waits for the sweep's end if its start cannot be put on record",
    ahead(0),
    async ({ node, kubelet }) => {
      owesSweep(node);
      await kubelet.run();
      node.kernel.isStateFull = true;
      await kubelet.run();
    },
  ],
  [
    "The sweep begins again for a pod of another user",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      await kubelet.run({ fsGroup: undefined, user: 1001 });
      await node.pass(7);
    },
  ],
  [
    "It then goes on for all that were ahead",
    ahead(0),
    async ({ node, kubelet }) => {
      owesSweep(node);
      await kubelet.run();
      await kubelet.run();
      await kubelet.run({ fsGroup: undefined, user: 1001 });
      await node.pass(7);
    },
  ],
  [
    "It does not begin again for a pod of the same user, or one that only reads",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      await kubelet.run({ fsGroup: undefined });
      await kubelet.run({ readOnly: true, user: 1001 });
      await node.pass(5);
    },
  ],
  [
    "A pod of another user that starts within the head start is spared too",
    ahead(1),
    async ({ node, kubelet }) => {
      const first = kubelet.run(always);
      await node.pass(0.7);
      await Promise.all([first, kubelet.run({ fsGroup: undefined, user: 1001 })]);
      await node.pass(7);
    },
  ],
  [
    "A second publish leaves the sweep alone",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.publish(await kubelet.run(always));
      await node.pass(5);
    },
  ],
  [
    "Unless the driver has taken the root's bits again",
    ahead(0),
    async ({ node, kubelet }) => {
      const pod = await kubelet.run(always);
      node.kernel.volume.root.mode = 0o755;
      await kubelet.publish(pod);
      await node.pass(5);
    },
  ],
  [
    "A restarted daemon takes the sweep up",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      await node.pass(2);
      await node.restart();
      await node.pass(6);
    },
  ],
  [
    "But not for a volume that a reload has forbidden",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      node.kill();
      await node.reload({ config: { allowedPaths: [] } });
      await node.restart();
    },
  ],
  [
    "A hand-back stops the sweep, and an attach takes it up",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      await node.handBack();
      await node.pass(6);
      node.show();
      node.say("the daemon attaches");
      await node.attach();
      await node.pass(6);
    },
  ],
  [
    "A sweep gives way to a pod of another group, and is then over",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      await kubelet.run({ fsGroup: 3000 });
      await node.pass(6);
    },
  ],
  [
    "A sweep that cannot list a directory is not tried again",
    ahead(0),
    async ({ node, kubelet }) => {
      node.directory.failingListings = 2;
      await kubelet.run(always);
      await node.pass(15);
    },
  ],
  [
    "Nor is one that somebody has cancelled",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      node.daemon.services.jobs.unfinished()[0].cancel(new Error("somebody has cancelled it"));
      await node.pass(8);
    },
  ],
  [
    "Nor one whose volume cannot be opened",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      node.addon.fail("openRoot", "EIO");
      await node.restart();
      await node.pass(8);
    },
  ],
  ...["s0:c1", undefined].map(
    (level): Script => [
      `A sweep of labels meets a pod of ${level ? "the same" : "a new"} level`,
      labelling,
      async ({ node, kubelet }) => {
        node.kernel.volume.root.label = label;
        await kubelet.run({ ...always, level: "s0:c1" });
        await kubelet.run({ fsGroup: undefined, level });
        await node.pass(8);
      },
    ],
  ),
  [
    "A sweep begins again when a pod of another user is found running",
    ahead(0),
    async ({ node, kubelet }) => {
      node.setting.msForEachEntry = 5000;
      await kubelet.run(always);
      node.isAttached = false;
      await kubelet.run({ user: 1001 });
      node.isAttached = true;
      await node.pass(22);
    },
  ],
  [
    "A pod that was turned away is no user of the volume",
    ahead(1),
    async ({ node, kubelet }) => {
      await kubelet.run({ user: 1001 }, { group: "x" });
      await kubelet.run(always);
      await node.pass(4);
    },
  ],
  [
    "A stopping daemon takes up no sweep",
    ahead(0),
    async ({ node, kubelet }) => {
      await kubelet.run(always);
      await node.daemon.services.jobs.stop();
      await node.pass(6);
    },
  ],
  [
    "A second pass counts the wrong entries of the first",
    ahead(0),
    async ({ node, kubelet }) => {
      Object.assign(node.directory, { failingListings: 1 });
      Object.assign(node.file, { gid: 0 });
      await kubelet.run(always);
      await node.pass(9);
    },
  ],
  [
    "A mapped pod waits for an interrupted walk",
    { csi: { idmap: "group" }, preparedFor: 2000 },
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000").set("pending", "v3:ownership;group=2000");
      await kubelet.run({ fsGroup: 3000 });
    },
  ],
];

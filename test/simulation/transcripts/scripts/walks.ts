// The order of a walk's writes, and the mark that it leaves when one of them fails.
import { hostPath } from "../../edges/kernel.ts";
import { emptyReport } from "../../edges/walk.ts";
import * as pods from "../edits.ts";
import type { Rig } from "../rig.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = ["disk", "job", "volume"];

const label = "system_u:object_r:container_file_t:s0:c1";
const prepared = { preparedFor: 2000 };
const directory = { node: { storage: "directory", labelBy: "walk" } } as const;
const labelling = { csi: { label: "pod" }, node: { labelBy: "walk" } } as const;
const noXattrs = { node: { storage: "no xattrs" } } as const;
const always = { policy: "Always" } as const;

const failure = (op: string, code: string, path = "file2") => ({ path: Buffer.from(path), op, code });
const failsWith = (...failures: object[]) => ({ failed: failures.length, failures });
const endsEarly = { ...failsWith(failure("chown", "EIO")), fatal: failure("chown", "EIO") };

/** The same fault for a pod, which starts all the same, and for a request, which must then change no more. */
const forBoth = (title: string, cause: (node: Rig) => unknown, given = {}): Script[] => [
  [
    `${title}, for a pod`,
    given,
    async ({ node, kubelet }) => {
      cause(node);
      await kubelet.run({ fsGroup: 3000, level: "s0:c1" });
    },
  ],
  [
    `${title}, for a request`,
    { ...given, ...directory },
    async ({ node }) => {
      cause(node);
      await node.request({ path: hostPath, group: 3000, label: given.csi && label });
    },
  ],
];

const turnsReadOnly = ({ addon }: Rig): void =>
  addon.meddle("setMark", (real, { mount }) => Object.assign(mount, { isReadOnly: true }) && real());

function onNfs({ kernel, addon }: Rig, facts: () => object = () => ({})): void {
  Object.defineProperty(kernel, "fsType", { value: "nfs4" });
  addon.facts(() => ({ sharedMarkError: "EOPNOTSUPP", ...facts() }));
}

export const scripts: Script[] = [
  ...forBoth("A change of group marks first, and changes the root last", () => {}, prepared),
  ["A tree that is right is never marked", prepared, ({ kubelet }) => kubelet.run(always)],
  [
    "A restart keeps the root's setgid bit",
    prepared,
    async ({ node, kubelet }) => {
      node.file.mode = 0o644;
      await kubelet.run(always);
    },
  ],
  [
    "A skip drops a mark that kubelet has made void",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs
        .set("pending", "v3:ownership,group;group=3000;unsettled")
        .set("mapping", "v1:1>2");
      await kubelet.run();
    },
  ],
  [
    "A walk drops the last mapping before its first write",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      await kubelet.run({ fsGroup: 4000 });
    },
  ],
  [
    "And before the root, if nothing below needs a write",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      await kubelet.run();
    },
  ],
  [
    "But last of all, if it puts that mapping on disk",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      await kubelet.run({ fsGroup: 3000 });
    },
  ],
  [
    "A root that holds no xattr has its mark in the state directory",
    noXattrs,
    ({ kubelet }) => kubelet.run(),
  ],
  [
    "A result says that the inodes were scanned, or why not",
    prepared,
    async ({ node, kubelet }) => {
      for (const scan of [{ wasScanned: true }, { whyNotScanned: "many-wrong" }]) {
        node.addon.report("prepare-below", scan);
        await kubelet.unpublish(await kubelet.run(always));
      }
    },
  ],
  [
    "And that the filesystem has refused every label",
    labelling,
    async ({ node, kubelet }) => {
      node.addon.report("prepare-below", { labelsUnsupported: true });
      await kubelet.run({ level: "s0:c1" });
    },
  ],
  [
    "keep-private tells a pod that names no user what it has spared",
    { csi: { modes: "keep-private" } },
    async ({ node, kubelet }) => {
      for (const [namesUser, leftAlone] of [
        [false, 2],
        [false, 0],
        [true, 2],
      ]) {
        node.addon.report("prepare-below", { leftAlone });
        const pod = await kubelet.run({ ...always, namesUser });
        if (!namesUser && leftAlone) await kubelet.publish(pod);
        await kubelet.unpublish(pod);
      }
    },
  ],
  [
    "It warns a request, as an exclude that matches nothing does",
    directory,
    async ({ node }) => {
      node.addon.report("prepare-below", { leftAlone: 1 });
      await node.request({ path: hostPath, group: 2000, modes: "keep-private", exclude: ["none"] });
      await node.request({ path: hostPath, group: 3000 });
      await node.request({ path: hostPath, group: 3000, exclude: ["none"] });
    },
  ],
  ["A proxy's excludes get no warning", { csi: { exclude: ["none"] } }, ({ kubelet }) => kubelet.run()],
  [
    "rootOnly leaves the mark and the last mapping as they are",
    { ...directory, ...prepared },
    async ({ node }) => {
      node.kernel.volume.xattrs.set("pending", "v3:ownership").set("mapping", "v1:2000>3000");
      await node.request({ path: hostPath, group: 3000, rootOnly: true });
      node.kernel.volume.root.isImmutable = true;
      await node.request({ path: hostPath, group: 4000, rootOnly: true });
    },
  ],
  [
    "A request is refused while another process writes",
    directory,
    async ({ node }) => {
      const other = Object.assign(node.kernel.open(hostPath), { isLocked: true });
      await node.request({ path: hostPath, group: 2000 });
      node.kernel.handles.delete(other);
    },
  ],
  [
    "A writer that has come and gone before the lock leaves a skip",
    directory,
    async ({ node }) => {
      const finish = (real) => Object.assign(node.kernel.volume.root, { gid: 2000, mode: 0o2775 }) && real();
      node.addon.meddle("lockRoot", finish);
      await node.request({ path: hostPath, group: 2000 });
    },
  ],
  [
    "A request past limits.walks is refused",
    { ...directory, config: { limits: { walks: 1 } } },
    async ({ node }) => {
      node.kernel.makeDirectory("/mnt/disk/other");
      node.addon.delay("setMark", 2, { to: 1 });
      const first = node.request({ path: hostPath, group: 2000 });
      await node.pass(1);
      await Promise.all([first, node.request({ path: "/mnt/disk/other", group: 2000 })]);
    },
  ],

  [
    "An entry that cannot be changed is listed, and mended alone at the next start",
    {},
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      await kubelet.unpublish(await kubelet.run());
      node.file.isImmutable = false;
      await kubelet.run();
    },
  ],
  [
    "Unless a pod has changed it since",
    {},
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      await kubelet.unpublish(await kubelet.run());
      Object.assign(node.file, { isImmutable: false, mode: 0o600 });
      await kubelet.run();
    },
  ],
  [
    "A second publish leaves the list for the next start",
    {},
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      const pod = await kubelet.run(always);
      Object.assign(node.file, { isImmutable: false });
      await kubelet.publish(pod);
    },
  ],
  [
    "A walk for a label keeps the list",
    labelling,
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      await kubelet.unpublish(await kubelet.run());
      await kubelet.unpublish(await kubelet.run({ fsGroup: undefined, level: "s0:c1" }));
      node.file.isImmutable = false;
      await kubelet.run({ fsGroup: undefined, level: "s0:c1" });
    },
  ],
  [
    "The list names the owner that was being set",
    { csi: { owner: "pod" } },
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      await kubelet.run();
    },
  ],
  [
    "Under modes: needed it is made too",
    { csi: { modes: "needed" } },
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      await kubelet.run();
    },
  ],
  [
    "No list is made by a walk that could not tell every leftover",
    prepared,
    async ({ node, kubelet }) => {
      Object.assign(node.file, { isImmutable: true, gid: 0 });
      node.kernel.volume.xattrs.set("pending", "v3:ownership=leftovers,group=leftovers;group=2000");
      await kubelet.run();
    },
  ],
  [
    "Nor by one that ends a mapping",
    prepared,
    async ({ node, kubelet }) => {
      node.file.isImmutable = true;
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      await kubelet.run({ fsGroup: 3000 });
    },
  ],
  ...forBoth("An entry is immutable", ({ file }) => Object.assign(file, { isImmutable: true }), prepared),
  ...forBoth("More entries fail than are listed", ({ addon }) =>
    addon.report("prepare-below", { failed: 2, failures: [failure("chown", "EPERM")] }),
  ),
  ...forBoth("One listing fails", ({ directory: entry }) => Object.assign(entry, { failingListings: 1 })),
  ...forBoth("Entries keep moving", ({ addon }) =>
    addon.report("prepare-below", failsWith(failure("settle", "EAGAIN"))),
  ),
  ...forBoth("The walk ends early", ({ addon }) => addon.report("prepare-below", endsEarly), prepared),
  ...forBoth("The walk cannot begin", ({ addon }) => addon.fail("prepare-below", "EAGAIN")),
  ...forBoth(
    "A label fails",
    ({ addon }) => addon.report("prepare-below", failsWith(failure("setlabel", "EPERM"))),
    labelling,
  ),
  ...forBoth(
    "The root's label fails",
    ({ addon }) => addon.report("prepare-root", failsWith(failure("setlabel", "EPERM", "."))),
    labelling,
  ),
  ...forBoth(
    "The root is immutable",
    ({ kernel }) => Object.assign(kernel.volume.root, { isImmutable: true }),
    labelling,
  ),
  ...forBoth("The root cannot be read again", ({ addon }) =>
    addon.report("prepare-root", failsWith(failure("stat", "EIO", "."))),
  ),
  ...forBoth("The root's own step cannot begin", ({ addon }) => addon.fail("prepare-root", "EAGAIN")),
  ...forBoth("The root keeps its setgid bit", ({ addon }) => addon.fail("dropSetgid", "EPERM"), prepared),
  ...forBoth("The filesystem has turned read-only", turnsReadOnly),
  ...forBoth("The mark has no place", ({ addon, kernel }) => {
    addon.fail("setMark", "ENOSPC");
    kernel.isStateFull = true;
  }),
  ...forBoth("The mark cannot be cleared", ({ addon }) => addon.fail("clearMark", "EIO")),
  [
    "A pod waits while a listing fails, unless the walk has ended early",
    {},
    async ({ node, kubelet }) => {
      node.directory.failingListings = 4;
      const pod = await kubelet.run();
      node.addon.report("prepare-below", { fatal: failure("stat", "EIO") });
      await kubelet.publish(pod);
    },
  ],
  [
    "Behind a root that kubelet trusts, any pod may start meanwhile",
    prepared,
    async ({ node, kubelet }) => {
      node.directory.failingListings = 2;
      await kubelet.run(always);
    },
  ],
  [
    "A walk for a running pod that fails names the time since which it runs",
    prepared,
    async ({ node, kubelet }) => {
      const pod = await kubelet.run(always);
      await node.pass(3);
      node.directory.failingListings = 2;
      await kubelet.publish(pod);
    },
  ],
  [
    "A request that can change nothing leaves an earlier mark as it was",
    { ...directory, ...prepared },
    async ({ node }) => {
      node.kernel.volume.xattrs.set("pending", "v3:ownership=leftovers;group=2000");
      node.addon.fail("prepare-below", "EAGAIN");
      await node.request({ path: hostPath, group: 2000 });
    },
  ],
  [
    "A cancelled walk keeps its mark, and leaves the root",
    { node: { msForEachEntry: 1000 } },
    async ({ node, kubelet }) => {
      node.directory.failingListings = 1;
      await kubelet.overtake(await node.pod(), 1.5);
    },
  ],
  [
    "One that is cancelled while it takes the lock writes nothing",
    {},
    async ({ node, kubelet }) => {
      node.addon.delay("lockRoot", 2);
      await kubelet.overtake(await node.pod(), 1);
    },
  ],

  [
    "modes: needed tries the group on the root first, where the storage may ignore it",
    { csi: { modes: "needed" }, ...noXattrs },
    ({ kubelet }) => kubelet.run(),
  ],
  [
    "If it does, nothing is changed",
    { csi: { modes: "needed" }, ...noXattrs },
    async ({ node, kubelet }) => {
      const refuses = (_real, _handle, _order, asksToWrite) => {
        const fatal = failure("chown", "EOPNOTSUPP", ".");
        const report = node.clock.call(asksToWrite).then(() => node.pass(0.1));
        return {
          report: report.then(() => ({ ...emptyReport(), failed: 1, failures: [fatal], fatal })),
          allowWrites() {},
        };
      };
      node.addon.meddle("probe-group", refuses);
      await kubelet.run();
    },
  ],
  [
    "It remembers a root that it has left as it was",
    { csi: { modes: "needed" } },
    async ({ node, kubelet }) => {
      node.kernel.volume.root.uid = 1000;
      await kubelet.unpublish(await kubelet.run());
      await kubelet.run();
    },
  ],
  [
    "But not one that it has changed",
    { csi: { modes: "needed" } },
    async ({ node, kubelet }) => {
      await kubelet.unpublish(await kubelet.run());
      node.say("root resets the root");
      Object.assign(node.kernel.volume.root, { gid: 0, mode: 0o755 });
      await kubelet.run();
    },
  ],
  [
    "On NFS the mark goes before the listing",
    {},
    async ({ node, kubelet }) => {
      onNfs(node);
      await kubelet.run();
    },
  ],
  [
    "So nothing is listed there if it cannot be written",
    {},
    async ({ node, kubelet }) => {
      onNfs(node);
      turnsReadOnly(node);
      await kubelet.run();
    },
  ],
  [
    "A root that another node has changed meanwhile stays marked",
    {},
    async ({ node, kubelet }) => {
      const isOvertaken = () => node.file.gid === 2000 && node.kernel.volume.root.gid === 0;
      onNfs(node, () => (isOvertaken() ? { gid: 3000 } : {}));
      await kubelet.run();
    },
  ],
  ...[{ gid: 2000 }, { gid: 5 }, { uid: 1000 }, { uid: 5 }].map(
    (ids): Script => [
      "A leftover whose IDs have changed since is mended only if those are the wanted ones",
      { csi: { owner: "pod" } },
      async ({ node, kubelet }) => {
        node.file.isImmutable = true;
        await kubelet.unpublish(await kubelet.run());
        node.say(`the file gets ${JSON.stringify(ids)}`);
        Object.assign(node.file, { isImmutable: false, ...ids });
        await kubelet.run();
      },
    ],
  ),
  [
    "A request that finishes a sweep spares every user while a pod has the tree",
    { ...directory, ...prepared },
    async ({ node, kubelet }) => {
      await kubelet.run();
      node.kernel.volume.xattrs.set("pending", "v3:ownership=sweep@1800000000000;users=5;group=2000");
      await node.request({ path: hostPath, group: 2000 });
    },
  ],
  [
    "A skip that must write takes the lock",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("pending", "v3:ownership,group;group=3000;unsettled");
      node.addon.fail("lockRoot", "EIO");
      await kubelet.run();
    },
  ],
  [
    "The last mapping stays if the root cannot be changed",
    prepared,
    async ({ node, kubelet }) => {
      node.kernel.volume.xattrs.set("mapping", "v1:2000>3000");
      node.kernel.volume.root.isImmutable = true;
      await kubelet.run({ fsGroup: 3000 });
    },
  ],
  [
    "No list is made while the root keeps its former group",
    { ...directory, ...prepared },
    async ({ node }) => {
      node.file.isImmutable = true;
      await node.request({ path: hostPath, group: 3000, modes: "keep" });
    },
  ],
  [
    "kubelet waits for a CSI pod's walk, so its subPaths need no second pass",
    {},
    ({ kubelet }) => kubelet.run(pods.withSubPaths("a")),
  ],
];

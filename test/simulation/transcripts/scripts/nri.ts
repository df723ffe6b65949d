// The NRI plugin: which volumes it serves, and when a container is held.
import { systemError } from "../../edges/disk.ts";
import { hostPath } from "../../edges/kernel.ts";
import * as pods from "../edits.ts";
import type { Rig } from "../rig.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = ["event", "warning", "job", "metric", "volume"];

const plain = { nri: {} };
const slow = (nri = {}) => ({ nri, node: { msForEachEntry: 2000 } });
const inPod = (rest: string, pod = "pod1"): string => `/var/lib/kubelet/pods/${pod}/${rest}`;
const ofPlugin = (plugin: string, name = "pv", pod = "pod1"): string =>
  inPod(`volumes/kubernetes.io~${plugin}/${name}`, pod);

function mountAt({ kernel }: Rig, path: string): void {
  kernel.makeDirectory(path);
  kernel.mountVolume(path);
}

/** One pod on a PersistentVolume with this source, which kubelet has mounted at `path`. */
const onVolume = (title: string, spec: object, nri = {}, path?: string): Script => [
  title,
  { nri },
  async ({ node, runtime }) => {
    node.say(`the PersistentVolume has ${JSON.stringify(spec, (_, value) => value ?? null)}`);
    node.api.volume(spec);
    if (path) mountAt(node, path);
    const pod = await runtime.run({}, path && { sources: [path] });
    await runtime.stopSandbox(pod);
    node.say(
      `  tracked: ${[...node.kernel.files].some(([name, { text }]) => name.endsWith("volumes.json") && text.includes("paths"))}`,
    );
  },
];

const emptyDir = (title: string, source: object, nri: object): Script => [
  title,
  { nri },
  async ({ node, runtime }) => {
    const path = ofPlugin("empty-dir", "data");
    mountAt(node, path);
    await runtime.run(pods.withVolume(`emptyDir ${JSON.stringify(source)}`, { emptyDir: source }), {
      sources: undefined,
    });
  },
];

const nfs = { hostPath: undefined, nfs: { server: "server", path: "/export" } };
const tracked = { track: true };

export const scripts: Script[] = [
  [
    "The work begins with the sandbox, and is done once",
    plain,
    async ({ node, runtime }) => {
      const pod = await node.pod();
      await runtime.runSandbox(pod);
      await runtime.create(pod);
      await runtime.create(pod);
      await runtime.stopSandbox(pod);
      await runtime.run();
    },
  ],
  [
    "A pod that needs nothing is not served",
    plain,
    async ({ node, runtime }) => {
      for (const traits of [
        { fsGroup: undefined },
        { readOnly: true },
        pods.noVolumes,
        pods.unmounted,
        pods.inline,
      ])
        await runtime.run(traits);
      await runtime.create(await node.pod(), { name: "other" });
    },
  ],
  ["A claim that is listed twice is served once", plain, ({ runtime }) => runtime.run(pods.claimTwice)],
  [
    "Nor does a container wait that mounts no such volume",
    plain,
    async ({ node, runtime }) => {
      node.api.trouble("pods", 500);
      const pod = await node.pod();
      const unserved = [
        inPod("etc-hosts"),
        ofPlugin("secret"),
        ofPlugin("empty-dir"),
        inPod("other/kubernetes.io~nfs/pv"),
      ];
      await runtime.create(pod, { sources: unserved });
      for (const source of [inPod("volume-subpaths/pv"), ofPlugin("nfs"), ofPlugin("local-volume")])
        await runtime.create(pod, { sources: [unserved[0], source] });
    },
  ],
  [
    "With emptyDirs alone, that goes for every claim",
    { nri: { storageClasses: [], emptyDir: true, track: true } },
    async ({ node, runtime }) => {
      const pod = await node.pod();
      await runtime.create(pod, { sources: [hostPath, ofPlugin("nfs")] });
      await runtime.create(pod, { sources: [ofPlugin("empty-dir")] });
    },
  ],
  ...[{ volumeName: undefined }, { storageClassName: "other" }, { storageClassName: undefined }].map(
    (spec): Script => [
      "A claim must be bound, and of a served class",
      plain,
      async ({ node, runtime }) => {
        node.say(`the claim has ${JSON.stringify(spec, (_, value) => value ?? null)}`);
        node.api.claim("claim", spec);
        node.api.volume({ storageClassName: "storageClassName" in spec ? spec.storageClassName : "class" });
        await runtime.run();
      },
    ],
  ),
  ...[
    { claimRef: undefined },
    { claimRef: { namespace: "other", name: "claim" } },
    { claimRef: { namespace: "test", name: "other" } },
    { storageClassName: "other" },
  ].map((spec) => onVolume("The volume must agree", spec)),
  onVolume(
    "A hostPath must be a directory",
    { hostPath: { path: hostPath, type: "DirectoryOrCreate" }, capacity: undefined },
    tracked,
  ),
  onVolume("A file is not served", { hostPath: { path: hostPath, type: "File" } }),
  onVolume("Nor is a CSI volume", { hostPath: undefined, csi: {} }),
  onVolume("An NFS volume is served at the pod's mount, and let go with it", nfs, tracked, ofPlugin("nfs")),
  onVolume("Unless it is read-only", { ...nfs, nfs: { ...nfs.nfs, readOnly: true } }, {}, ofPlugin("nfs")),
  onVolume("kubelet gives a local volume its group", { hostPath: undefined, local: { path: hostPath } }),
  onVolume("So it is only tracked", { hostPath: undefined, local: { path: hostPath } }, tracked),
  onVolume(
    "A local device is tracked at the pod's mount",
    { hostPath: undefined, local: { path: "/dev/sdb" } },
    tracked,
    ofPlugin("local-volume"),
  ),
  onVolume("A claim is held to its size", {}, { limit: "size" }),
  emptyDir("An emptyDir is held to its sizeLimit", { sizeLimit: "1Mi" }, { emptyDir: true, limit: "size" }),
  emptyDir("One that has none is only tracked", {}, { emptyDir: true, limit: "size" }),
  emptyDir("One in memory is kubelet's business", { medium: "Memory" }, { emptyDir: true, track: true }),
  emptyDir("None is served unless the config asks", {}, tracked),
  [
    "A path outside allowedPaths is left as it is",
    { nri: {}, config: { allowedPaths: [] } },
    async ({ runtime }) => {
      await runtime.run();
      await runtime.run({ fsGroup: undefined });
    },
  ],
  [
    "Rules and annotations count",
    {
      nri: {
        allowAttributes: ["modes"],
        rules: [{ namespaces: ["test"], storageClasses: ["class"], owner: "pod" }],
      },
    },
    async ({ node, runtime }) => {
      node.api.claim("claim", { annotations: { "volready/modes": "keep", "volready/track": "true" } });
      await runtime.run();
    },
  ],

  [
    "A container is held during a long walk, and then answered quickly",
    slow(),
    async ({ node, runtime }) => {
      const pod = await runtime.run();
      await runtime.create(pod);
      await node.pass(4);
      await runtime.create(pod);
    },
  ],
  [
    "A long walk that changes nothing is told of too",
    { ...slow({ policy: "always" }), preparedFor: 2000 },
    async ({ node, runtime }) => {
      await runtime.run();
      await node.pass(4);
    },
  ],
  [
    "The walk stops with its sandbox, and a new sandbox waits for that",
    slow(),
    async ({ node, runtime }) => {
      const pod = await runtime.run();
      await runtime.runSandbox(pod, "second");
      await node.pass(6);
      await runtime.create(pod, {}, "second");
    },
  ],
  [
    "A sandbox that stops during the look-up gets no walk",
    plain,
    async ({ node, runtime }) => {
      node.api.health = "slow";
      const pod = await node.pod();
      await runtime.runSandbox(pod);
      await runtime.stopSandbox(pod);
      await node.pass(5);
    },
  ],
  [
    "A directory that the runtime has yet to make is served at the container",
    plain,
    async ({ node, runtime }) => {
      const pod = await node.pod();
      node.addon.fail("openRoot", "ENOENT", { to: 1 });
      await runtime.runSandbox(pod);
      await runtime.create(pod);
    },
  ],
  [
    "So it is if the container comes during that try",
    plain,
    async ({ node, runtime }) => {
      const missing = () => node.clock.call(() => Promise.reject(systemError("ENOENT", "open")), 500);
      node.addon.meddle("openRoot", missing, { to: 1 });
      const pod = await node.pod();
      await runtime.runSandbox(pod);
      await runtime.create(pod);
    },
  ],
  ...["ENOENT", "EIO"].map(
    (code): Script => [
      `No container is held for a volume that cannot be opened: ${code}`,
      plain,
      async ({ node, runtime }) => {
        node.addon.fail("openRoot", code);
        const pod = await node.pod();
        await runtime.runSandbox(pod);
        await runtime.create(pod);
      },
    ],
  ),
  [
    "Nor for long by one that hangs",
    plain,
    async ({ node, runtime }) => {
      node.addon.delay("openRoot", 100);
      const pod = await runtime.run();
      await node.pass(5);
      await runtime.create(pod);
    },
  ],
  [
    "Nor by an entry that cannot be changed",
    plain,
    async ({ node, runtime }) => {
      node.file.isImmutable = true;
      await runtime.run();
    },
  ],
  [
    "Nor by tracking that fails",
    { nri: tracked },
    async ({ node, runtime }) => {
      node.addon.fail("projectFacts", "EIO");
      await runtime.run({ fsGroup: undefined });
    },
  ],
  [
    "A pod starts as it is while the API server fails, and is served later",
    plain,
    async ({ node, runtime }) => {
      node.api.trouble("claims", 500);
      await runtime.run();
      await runtime.run();
      node.api.heal();
      await node.pass(31);
    },
  ],
  [
    "A silent API server holds only the first container",
    plain,
    async ({ node, runtime }) => {
      node.api.trouble("claims", "hangs");
      const pod = await runtime.run();
      await node.pass(10);
      await runtime.create(pod);
      await runtime.run();
      node.api.heal();
      node.setting.msForEachEntry = 200;
      await runtime.run();
      await node.pass(11);
    },
  ],

  [
    "Pods that run when the plugin connects are served behind them",
    plain,
    async ({ node, runtime }) => {
      const pod = await node.pod();
      await runtime.list(pod);
      await runtime.create(pod);
      await runtime.list(pod);
    },
  ],
  [
    "But not those that mount no such volume",
    plain,
    async ({ node, runtime }) => {
      await runtime.list({ ...(await node.pod()), container: { sources: [inPod("etc-hosts")] } });
    },
  ],
  [
    "A held container that the runtime has started has its walk planned again",
    slow({ modes: "kubelet" }),
    async ({ node, runtime }) => {
      await runtime.list(await runtime.run());
      await node.pass(8);
    },
  ],
  ...[[hostPath], ["/elsewhere", inPod("volume-subpaths/pv/app/0")], undefined, ["/elsewhere"]].map(
    (sources): Script => [
      "A running pod that may have the volume is looked up before a walk",
      { ...plain, preparedFor: 3000 },
      async ({ node, runtime }) => {
        const running = await node.pod({ fsGroup: 3000, user: 1001 });
        node.say(`it mounts ${sources ?? "too much to tell"}`);
        node.api.trouble("claims", 500);
        await runtime.list({ ...running, container: { sources } });
        node.api.heal();
        await runtime.run();
      },
    ],
  ),
  [
    "A walk begins again for a pod that starts during it, and keeps its access",
    { ...slow(), preparedFor: 3000 },
    async ({ node, runtime }) => {
      await runtime.run();
      await runtime.run({ fsGroup: undefined, otherGroup: 3000, user: 1001 });
      await node.pass(8);
    },
  ],
  [
    "Pods of one export meet, whatever their mounts",
    plain,
    async ({ node, runtime }) => {
      node.api.volume(nfs);
      for (const [at, fsGroup] of [2000, 3000].entries()) {
        const path = ofPlugin("nfs", "pv", `pod${at + 1}`);
        mountAt(node, path);
        await runtime.run({ fsGroup }, { sources: [path] });
      }
    },
  ],

  ...[{}, { modes: "keep-private" }, { modes: "kubelet" }, tracked].map(
    (nri): Script => [
      "Modes that go by the user wait for the runtime to name it",
      { nri },
      async ({ node, runtime }) => {
        const pod = await node.pod({ namesUser: false });
        await runtime.runSandbox(pod);
        await runtime.create(pod);
      },
    ],
  ),
  [
    "They do not wait for a container that only reads",
    plain,
    async ({ node, runtime }) => {
      const reader = pods.withSecondContainer("that only reads", {}, { readOnly: true });
      const edit = (pod) => {
        reader.edit(pod);
        pod.spec.containers[0].securityContext = { runAsUser: 1000 };
      };
      await runtime.runSandbox(await node.pod({ ...reader, edit, namesUser: false }));
    },
  ],
  ...[{}, { modes: "keep-private" }].map(
    (nri): Script => [
      "An init container of root's needs only keep-private's work",
      { nri },
      async ({ runtime }) => {
        const pod = await runtime.run(
          { namesUser: false, ...pods.withSecondContainer("that names no user", {}) },
          { user: { uid: 0, groups: [0] } },
        );
        await runtime.create(pod, { name: "second" });
      },
    ],
  ),
  [
    "One of another user needs the walk at once",
    plain,
    ({ runtime }) => runtime.run({ namesUser: false, ...pods.withSecondContainer("that names no user", {}) }),
  ],
  [
    "An older runtime names no user",
    plain,
    ({ runtime }) => runtime.run({ namesUser: false }, { user: undefined }),
  ],
  [
    "The groups that the runtime names count",
    plain,
    async ({ node, runtime }) => {
      Object.assign(node.file, { gid: 77, mode: 0o664 });
      Object.assign(node.directory, { uid: 5, gid: 2000, mode: 0o770 });
      await runtime.run({}, { user: { uid: 1000, groups: [77] } });
    },
  ],
  ...[["a/b"], ["."], ["a", Array(17).fill("x").join("/")], [Array(16).fill("x").join("/")]].map(
    (subPaths): Script => [
      "A subPath that kubelet has made during the walk is mended after it",
      plain,
      async ({ node, runtime }) => {
        const { volume } = node.kernel;
        const make = (name: string, parent) =>
          Object.assign(volume.add(parent, { isDirectory: true, uid: 0, gid: 0, mode: 0o755 }), { name });
        node.addon.meddle(
          "prepare-root",
          (real) => make("b", make("a", volume.root)) && make("other", volume.root) && real(),
        );
        await runtime.run(pods.withSubPaths(...subPaths));
      },
    ],
  ),
  [
    "A pod is told of another's group even if it needs no walk",
    { ...plain, preparedFor: 3000 },
    async ({ runtime }) => {
      await runtime.run({ fsGroup: 3000, user: 1001 });
      await runtime.run();
      await runtime.run();
      await runtime.run();
    },
  ],
  [
    "A volume that was only tracked gets its group for a later container",
    { nri: tracked },
    async ({ runtime }) => {
      const pod = await runtime.run(
        { namesUser: false, ...pods.withSecondContainer("that names no user", {}) },
        { user: { uid: 0, groups: [0] } },
      );
      await runtime.create(pod, { name: "second" });
    },
  ],
  [
    "Each of a pod's claims is served, and one that fails is counted",
    plain,
    async ({ node, runtime }) => {
      node.api.claim("other", { volumeName: "other" });
      node.api.volume(
        { hostPath: { path: "/mnt/disk/missing" }, claimRef: { namespace: "test", name: "other" } },
        "other",
      );
      const edit = (pod) => {
        pods.twoClaims.edit(pod);
        pod.spec.containers[0].volumeMounts.push({ name: "other" });
      };
      await runtime.run({ ...pods.twoClaims, edit });
    },
  ],
];

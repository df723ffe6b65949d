// What the proxy makes of its config, the request, the pod and the claim, and what it asks the API server for that.
import * as pods from "../edits.ts";
import type { PublishFields } from "../kubelet.ts";
import type { Given, Rig } from "../rig.ts";
import type { Collection, Script } from "../script.ts";

export const channels: Collection["channels"] = ["api", "warning"];

type Case = [traits?: Parameters<Rig["pod"]>[0], fields?: PublishFields];

/** Publishes one pod for each case, in turn, and shows its plan. */
const plans = (title: string, given: Given, cases: Case[], before?: (node: Rig) => unknown): Script => [
  title,
  given,
  async ({ node, kubelet }) => {
    await before?.(node);
    for (const [traits, fields] of cases) {
      const pod = await kubelet.run(traits, fields);
      node.showPlan(pod);
      await kubelet.unpublish(pod, { isSilent: true });
    }
  },
];

const usual: Case = [];
const noGroup: Case = [{ fsGroup: undefined }];
const readOnly: Case = [{ readOnly: true }];
const level = { level: "s0:c1" };
const fixed = { policy: "OnRootMismatch" };
const selinux = { labelBy: "walk" } as const;
const byMount = { csi: { ...fixed, label: "pod", labelBy: "mount" }, node: selinux };
const label = (ofLevel: string) => `system_u:object_r:container_file_t:${ofLevel}`;
const podInfo = { "csi.storage.k8s.io/pod.name": "named", "csi.storage.k8s.io/pod.namespace": "test" };
const trouble = (part: string, fault) => (node: Rig) => node.api.trouble(part, fault);
const annotated = (annotations: object) => (node: Rig) => {
  node.say(`the claim has ${JSON.stringify(annotations)}`);
  node.api.claim("claim", { annotations });
};
const withSecondClaim = (node: Rig) => node.api.claim("other", { volumeName: "other" });

export const scripts: Script[] = [
  plans("By default only a pod that may write and has an fsGroup gets a plan", {}, [
    usual,
    [{ policy: "Always" }],
    noGroup,
    readOnly,
    [{}, { isBlock: true }],
    [pods.inline],
    [pods.noVolumes],
  ]),
  plans("The mount group must be an ID", {}, [
    [{}, { group: "x2000" }],
    [{}, { group: "2000x" }],
    [{}, { group: "4294967295" }],
    [{}, { group: "4294967294" }],
  ]),
  plans("fsGroupPolicy None sets no group", { csi: { fsGroupPolicy: "None" } }, [usual]),
  plans("fsGroupPolicy File asks for no type and no access mode", {}, [[{}, { fsType: "", accessMode: 5 }]]),
  plans(
    "ReadWriteOnceWithFSType goes by all of the volume's access modes",
    { csi: { ...fixed, fsGroupPolicy: "ReadWriteOnceWithFSType" } },
    [
      usual,
      [{}, { accessMode: 7 }],
      [{}, { fsType: "" }],
      [{}, { accessMode: 5 }],
      [{}, { accessMode: 5, path: "/var/lib/kubelet/pods/pod5/volumes/other/pv" }],
    ],
  ),
  ...(["ReadWriteOncePod", "ReadWriteMany"] as const).map((accessMode) =>
    plans(
      `The volume's only access mode is ${accessMode}`,
      { csi: { fsGroupPolicy: "ReadWriteOnceWithFSType" }, node: { accessMode } },
      [[{}, { accessMode: 5 }]],
    ),
  ),
  ...[403, 500].map((status) =>
    plans(
      `The access modes cannot be read: ${status}`,
      { csi: { fsGroupPolicy: "ReadWriteOnceWithFSType" } },
      [[{}, { accessMode: 5 }]],
      trouble("persistentvolumes", status),
    ),
  ),
  plans(
    "Without a cluster the pod is known only by the request",
    { hasNoCluster: true, csi: { fsGroupPolicy: "ReadWriteOnceWithFSType" } },
    [
      usual,
      [{}, { attributes: podInfo }],
      [{}, { attributes: { "csi.storage.k8s.io/pod.name": "named" } }],
      [{}, { attributes: { "csi.storage.k8s.io/pod.namespace": "test" } }],
      [{}, { accessMode: 5 }],
    ],
  ),
  plans(
    "A target outside allowedPaths is refused if there is work for it",
    { csi: { idmap: "group", label: "pod" }, config: { allowedPaths: [] }, node: selinux },
    [usual, noGroup, [{ fsGroup: undefined, ...level }]],
  ),
  plans("A path that is not kubelet's names no pod", {}, [
    [{}, { path: "/var/lib/kubelet/pods/pod1/volumes/kubernetes.io~csi/pv/mount/below" }],
  ]),

  plans("Head starts must know every pod that may write", { csi: { backgroundAfterSeconds: 0 } }, [
    usual,
    noGroup,
    readOnly,
  ]),
  plans("So they must if a rule gives them", { csi: { rules: [{ backgroundAfterSeconds: 0 }] } }, [noGroup]),
  plans("Or if an annotation may", { csi: { allowAttributes: ["backgroundAfterSeconds"] } }, [noGroup]),
  plans("modes: needed must know those that only read too", { csi: { modes: "needed" } }, [
    usual,
    noGroup,
    readOnly,
  ]),
  plans("So it must if a rule gives it", { csi: { rules: [{ modes: "needed" }] } }, [readOnly]),
  plans("Or if an annotation may", { csi: { allowAttributes: ["modes"] } }, [readOnly]),
  plans("A mapping concerns every pod", { csi: { ...fixed, idmap: "group" } }, [
    usual,
    noGroup,
    readOnly,
    [{ inUserNamespace: true }],
  ]),
  plans("So it does if a rule gives it", { csi: { rules: [{ idmap: "group" }] } }, [readOnly]),
  plans(
    "Or if an annotation may",
    { csi: { allowAttributes: ["idmap"] } },
    [readOnly],
    annotated({ "volready/idmap": "group" }),
  ),
  plans(
    "owner: pod takes the user on which the containers agree",
    { csi: { ...fixed, owner: "pod", exclude: ["lost+found"], allowOutsideLinks: false } },
    [usual, noGroup, [pods.withSecondContainer("of user 5", { runAsUser: 5 })]],
  ),
  plans("keep-private goes by the pod's user", { csi: { ...fixed, modes: "keep-private" } }, [
    usual,
    noGroup,
  ]),
  plans("A limit is for claims, and tracking for any pod that may write", { csi: { limit: "size" } }, [
    usual,
    noGroup,
    readOnly,
    [pods.inline],
    [pods.besideInline],
    [pods.noVolumes],
  ]),
  plans("Tracking alone sets no limit", { csi: { track: true } }, [noGroup]),
  plans(
    "A rule may limit a pod that has no fsGroup",
    { csi: { rules: [{ namespaces: ["other"] }, { storageClasses: ["class"], limit: "size" }] } },
    [noGroup],
  ),
  plans(
    "Other rules are not looked at for such a pod",
    { csi: { rules: [{ storageClasses: ["class"], modes: "keep" }] } },
    [usual, noGroup],
  ),
  plans(
    "The claim tells which of several is the volume",
    { csi: { owner: "pod" } },
    [[pods.twoClaims]],
    withSecondClaim,
  ),
  plans("It is read for its name alone too", {}, [[pods.twoClaims]], withSecondClaim),
  plans("But the pod does not wait long for that name", {}, [[pods.twoClaims]], trouble("claims", "hangs")),

  plans(
    "Attributes and annotations count where they are allowed",
    { csi: { allowAttributes: ["modes", "track"] } },
    [[{}, { attributes: { "volready/track": "true" } }], noGroup],
    annotated({ "volready/modes": "keep" }),
  ),
  plans(
    "One that is not allowed gets a warning",
    {},
    [[{}, { attributes: { "volready/modes": "keep" } }], noGroup],
    annotated({ "volready/owner": "pod" }),
  ),
  plans(
    "A bad value holds a pod, unless that only reads",
    { csi: { allowAttributes: ["idmap"] } },
    [usual, readOnly],
    annotated({ "volready/idmap": "yes" }),
  ),
  ...["track", "limit", "idmap"].map((name) =>
    plans(`A pod with no fsGroup reads its claim for ${name}`, { csi: { allowAttributes: [name] } }, [
      noGroup,
    ]),
  ),
  ...[403, 500, "hangs"].map((fault) =>
    plans(
      `A claim that may hold modes cannot be read: ${fault}`,
      { csi: { allowAttributes: ["modes", "track"] } },
      [usual, noGroup, readOnly],
      trouble("claims", fault),
    ),
  ),
  plans(
    "No pod waits long for a claim that may only ask for tracking",
    { csi: { allowAttributes: ["track"] } },
    [usual],
    trouble("claims", "hangs"),
  ),
  plans(
    "Nor for a rule that changes none of its files",
    { csi: { idmap: "group", rules: [{ storageClasses: ["class"] }] } },
    [noGroup],
    trouble("claims", "hangs"),
  ),

  ...[
    { policy: "pod" },
    fixed,
    { ...fixed, owner: "pod" },
    { ...fixed, idmap: "group" },
    { ...fixed, modes: "needed" },
    { ...fixed, modes: "keep-private" },
    { ...fixed, backgroundAfterSeconds: 0 },
  ].flatMap((csi) => [
    plans(
      "Which pods wait while the API server hangs",
      { csi },
      [[{}, { attributes: podInfo }], noGroup],
      trouble("pods", "hangs"),
    ),
    plans("Which wait on a node that has no kubeconfig", { csi }, [usual], trouble("pods", "no kubeconfig")),
  ]),

  plans(
    "label: pod is for a confined pod that names its level, and may write",
    { csi: { ...fixed, label: "pod" }, node: selinux },
    [
      [level],
      usual,
      [{ ...level, fsGroup: undefined }],
      [{ ...level, readOnly: true }],
      [level, { flags: ["context=any"] }],
    ],
  ),
  plans(
    "A rule may give the label",
    { csi: { ...fixed, rules: [{ storageClasses: ["class"], label: label("s0") }] }, node: selinux },
    [noGroup, readOnly],
  ),
  plans(
    "A pod with a label waits for its rule",
    {
      csi: { ...fixed, idmap: "group", label: label("s0"), rules: [{ storageClasses: ["class"] }] },
      node: selinux,
    },
    [noGroup, readOnly],
    trouble("claims", 500),
  ),
  plans("labelBy: mount asks for the context that serves the pod", byMount, [
    [level],
    usual,
    [{ ...level, readOnly: true }],
    [{ ...level, ...pods.privileged }],
    [{ ...level, ...pods.recursive }],
    [{ ...level, ...pods.withSubPaths("a/b") }],
    [pods.noSecurityContext],
    [level, { flags: ["context=any"] }],
  ]),
  plans(
    "A rule may ask for it, and a pod that only reads then waits for that rule",
    {
      csi: { ...fixed, label: "pod", rules: [{ storageClasses: ["class"], labelBy: "mount" }] },
      node: selinux,
    },
    [[{ ...level, readOnly: true }]],
    trouble("claims", 500),
  ),
  plans(
    "A fixed label without categories serves every level",
    { ...byMount, csi: { ...byMount.csi, label: label("s0") } },
    [[level], [{ ...level, ...pods.recursive }]],
  ),
  plans(
    "One with categories serves only its own",
    { ...byMount, csi: { ...byMount.csi, label: label("s0:c1") } },
    [[level], [{ level: "s0:c2" }], usual],
  ),
  plans(
    "Without a cluster it is taken on trust",
    { ...byMount, hasNoCluster: true, csi: { ...byMount.csi, label: label("s0:c1") } },
    [usual],
  ),
  plans(
    "So it is on a node that has no kubeconfig",
    { ...byMount, csi: { ...byMount.csi, label: label("s0:c1") } },
    [usual],
    trouble("pods", "no kubeconfig"),
  ),
  plans(
    "A pod whose own level cannot be read waits",
    byMount,
    [[{ ...level, readOnly: true }]],
    trouble("pods", "no kubeconfig"),
  ),
  plans("A malformed level gets no context", byMount, [[{ level: "malformed", readOnly: true }]], (node) =>
    node.addon.meddle("canonicalLabel", () => undefined),
  ),
  plans(
    "A label by walk asks for no context",
    { csi: { ...fixed, label: "pod", idmap: "group" }, node: selinux },
    [[level], [{ ...level, ...pods.privileged }]],
  ),

  plans(
    "Without a stage, a target gets the view if no second pod can come",
    { csi: { ...fixed, idmap: "group" }, node: { stages: false } },
    [
      usual,
      [{}, { accessMode: 6 }],
      [{}, { attributes: { "csi.storage.k8s.io/ephemeral": "true" } }],
      [pods.inline],
      [pods.besideInline],
      [pods.noVolumes],
    ],
  ),
  plans(
    "kubelet may send ReadWriteOncePod as another mode",
    { ...byMount, node: { ...selinux, stages: false, accessMode: "ReadWriteOncePod" } },
    [[level], [level, { flags: ["context=any"] }]],
  ),
  plans(
    "A volume that cannot be read may get a second pod",
    { csi: { ...fixed, idmap: "group" }, node: { stages: false } },
    [usual],
    trouble("persistentvolumes", 500),
  ),
  plans(
    "So may any on a node without a cluster",
    { hasNoCluster: true, csi: { idmap: "group" }, node: { stages: false } },
    [usual],
  ),
  plans(
    "A pod that only reads costs no request, unless it must be known",
    { csi: { allowAttributes: ["track"] } },
    [readOnly],
  ),
  plans("An inline volume beside a claim gets no limit either", { csi: { limit: "size" } }, [
    [pods.inlineBesideClaim],
  ]),
  plans(
    "The claim's name is not known if no claim is bound to the volume",
    { csi: { allowAttributes: ["modes"] } },
    [[pods.twoClaims]],
    (node) => {
      withSecondClaim(node);
      node.api.claim("claim", { volumeName: "third" });
    },
  ),
  [
    "A node without a cluster asks for no pod, and so never stands aside for want of one",
    { hasNoCluster: true, csi: { idmap: "group" }, node: { stages: false } },
    async ({ node, kubelet }) => {
      await kubelet.run();
      await node.pass(35);
      await kubelet.capabilities();
    },
  ],
];

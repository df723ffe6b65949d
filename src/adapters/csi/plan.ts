// Decides what a published volume needs, before anything is mounted. Once kubelet delegates, it applies
// none of its own conditions, so they are applied here.
import type { V1Volume } from "@kubernetes/client-node";
import type { PodStart, View } from "../../core/prepare/model.ts";
import type { PodPlan } from "../../core/records/record.ts";
import type { ProxyEntry } from "../../platform/config/csi.ts";
import { canonicalLabel, labelInPolicy } from "../../platform/host/selinux.ts";
import type { Claim, Cluster, PodIdentity } from "../../platform/kubernetes/cluster.ts";
import {
  getsNewLevel,
  isUnconfined,
  mountLabelOf,
  subPathsOf,
} from "../../platform/kubernetes/mount-label.ts";
import {
  fileLabelOf,
  onlyClaimOf,
  type Pod,
  runAsUserOf,
  volumesThatMayBe,
} from "../../platform/kubernetes/pod-spec.ts";
import { accessOf, usersOf } from "../../platform/kubernetes/pod-users.ts";
import { PodVolume } from "../../platform/kubernetes/pod-volume.ts";
import type { PodReference } from "../../platform/kubernetes/pods.ts";
import {
  firstRule,
  ownershipFor,
  resolveSettings,
  type Settings,
} from "../../platform/kubernetes/settings.ts";
import { isDenied, NoKubeconfig } from "../../platform/kubernetes/unreadable.ts";
import { limits } from "../../platform/schema/request.ts";
import { within } from "../../platform/util/async.ts";
import { messageOf, Refusal } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import type { ProxyContext } from "./context.ts";
import type { PublishRequest } from "./messages.ts";
import type { PlanWarning } from "./metrics.ts";

/** SINGLE_NODE_WRITER, SINGLE_NODE_SINGLE_WRITER and SINGLE_NODE_MULTI_WRITER. */
const readWriteOnceModes = [1, 6, 7];
const kubeletTarget = /\/pods\/([^/]+)\/volumes\/kubernetes\.io~csi\/([^/]+)\/mount\/?$/;
const singleWriterMode = 6;
/** The longest that a pod waits for its own object, where only events and sweeps need that. */
const nameWaitMs = 500;
/** The same for a setting that changes nothing in its files. */
const settingWaitMs = 5000;

type PublishPlan = PodPlan & { start: PodStart };

const layersOf = (entry: ProxyEntry) => [entry, ...entry.rules];

export const mapsMounts = (entry: ProxyEntry): boolean =>
  layersOf(entry).some(({ idmap = "off" }) => idmap !== "off") || entry.allowAttributes.includes("idmap");

export const labelsByMount = (entry: ProxyEntry): boolean =>
  layersOf(entry).some(({ labelBy }) => labelBy === "mount");

const hasHeadStarts = (entry: ProxyEntry): boolean =>
  layersOf(entry).some(({ backgroundAfterSeconds = "off" }) => backgroundAfterSeconds !== "off") ||
  entry.allowAttributes.includes("backgroundAfterSeconds");

const mayUseNeeded = (entry: ProxyEntry): boolean =>
  layersOf(entry).some(({ modes }) => modes === "needed") || entry.allowAttributes.includes("modes");

/** Undefined when there is nothing to do. Throws `PodUnreadable`, or a refusal for a bad attribute, group or target. */
export async function planPublish(
  publish: PublishRequest,
  context: ProxyContext,
  signal: AbortSignal,
  options: Pick<Subject, "view" | "ignoresBadValues">,
): Promise<PublishPlan | undefined> {
  if (!publish.mount) return undefined;
  const [, uid, directory = ""] = kubeletTarget.exec(publish.targetPath) ?? [];
  const info = (key: string) => publish.attributes.get(`csi.storage.k8s.io/pod.${key}`);
  const reference = { uid, name: info("name"), namespace: info("namespace") };
  return new Planner(publish, context, signal, { reference, directory, ...options }).plan(publish.mount);
}

type Mount = NonNullable<PublishRequest["mount"]>;

interface Subject {
  reference: PodReference;
  /** The volume's name in the pod's directory. */
  directory: string;
  /** That of the volume's stage, or of any pod's mapped target. */
  view?: View;
  /** The pod has waited long enough for its attributes and annotations to be mended. */
  ignoresBadValues?: boolean;
}

class Planner {
  readonly #publish: PublishRequest;
  readonly #context: ProxyContext;
  readonly #cluster: Cluster;
  readonly #signal: AbortSignal;
  readonly #subject: Subject;
  readonly #volume: PodVolume;
  #claim?: Claim;

  constructor(publish: PublishRequest, context: ProxyContext, signal: AbortSignal, subject: Subject) {
    this.#publish = publish;
    this.#context = context;
    this.#cluster = context.services.cluster;
    this.#signal = signal;
    this.#subject = subject;
    this.#volume = new PodVolume(this.#cluster, subject.reference, subject.directory, signal);
  }

  async plan(mount: Mount): Promise<PublishPlan | undefined> {
    const { config } = this.#context;
    const { targetPath: path, readOnly } = this.#publish;
    const volume = this.#volume;
    // A pod that needs no work may still need the volume's view, or change files behind another pod's sweep.
    const mayNeedView = mapsMounts(config) || labelsByMount(config) || this.#subject.view !== undefined;
    // Under `modes: needed`, another pod's walk must know whose access to keep.
    const isWatched = mayNeedView || mayUseNeeded(config) || (hasHeadStarts(config) && !readOnly);
    if (readOnly && !isWatched) return undefined;

    const group = readOnly ? undefined : await this.#group(mount);
    if (group !== undefined) this.#admit();
    // A context= mount gives every file its label already.
    const mayLabel = !mount.hasContextFlag && layersOf(config).some(({ label }) => label !== undefined);
    const isEssential = group !== undefined || (mayLabel && (!readOnly || labelsByMount(config)));
    const settings = await this.#settings(isEssential, isWatched);
    let label = mayLabel && !readOnly ? settings.label : undefined;
    if (label === "pod") label = await fileLabelOf(await volume.pod(), await volume.entries());
    if (label !== undefined) this.#admit();
    const track = !readOnly && settings.track;
    if (group === undefined && label === undefined && !track && !(isWatched && this.#isAdmitted()))
      return undefined;

    const mayMap = settings.idmap !== "off" || this.#subject.view?.mapping !== undefined;
    const needsPod = group !== undefined && (settings.policy === "pod" || settings.owner === "pod");
    const waitsForPod = group !== undefined && (needsPod || mayMap || settings.modes === "needed");
    const goesByUsers = settings.modes === "keep-private" || settings.modes === "needed";
    const reading = this.#podIf(needsPod, mayMap || goesByUsers);
    const pod = await (waitsForPod ? reading : this.#ifPrompt(reading));
    const needsEntries = pod && group !== undefined && (settings.owner === "pod" || mayMap || goesByUsers);
    const entries = needsEntries ? await volume.entries() : undefined;
    const ownership = ownershipFor(
      settings,
      group === undefined ? undefined : pod,
      entries ?? [],
      this.#warn,
    );
    const runAsUser = pod && entries && runAsUserOf(pod, entries);

    const start: PodStart = {
      backgroundAfterSeconds: settings.backgroundAfterSeconds,
      idmap: settings.idmap,
      modes: settings.modes,
      runAsUser,
      inUserNamespace: pod?.spec.hostUsers === false,
      ...(mayNeedView && (await this.#viewOf(mount, settings))),
    };
    const known =
      pod ??
      (await within(
        nameWaitMs,
        this.#podIf(false, true).catch(() => undefined),
      ));
    const volumes = entries ?? (known ? volumesThatMayBe(known, this.#subject.directory) : []);
    const isInline = known?.spec.volumes?.some(({ csi, name }) => csi && name === this.#subject.directory);
    return {
      request: {
        path,
        group,
        ...ownership,
        label,
        modes: group === undefined ? undefined : settings.modes,
        exclude: settings.exclude,
        allowOutsideLinks: config.allowOutsideLinks || undefined,
        track: track || undefined,
      },
      pod: await this.#identityOf(known),
      users: readOnly ? [] : known && usersOf(known),
      access: known && accessOf(known, volumes),
      start: { ...start, getsNewLevel: known && getsNewLevel(known, volumes) },
      size:
        track && settings.isLimited && !isInline ? { persistentVolume: this.#subject.directory } : undefined,
    };
  }

  #admit(): void {
    this.#context.services.allowedPaths.admit(this.#publish.targetPath);
  }

  #isAdmitted(): boolean {
    try {
      this.#admit();
      return true;
    } catch {
      return false;
    }
  }

  /** For what a pod can start without. */
  #ifPrompt<T>(reading: Promise<T>): Promise<T | undefined> {
    return within(
      settingWaitMs,
      reading.catch(() => undefined),
    );
  }

  /** Only a pod whose files are to be changed waits for its rule and its claim. */
  async #settings(isEssential: boolean, isWatched: boolean): Promise<Settings> {
    const { config } = this.#context;
    const { attributes, readOnly } = this.#publish;
    const reading = this.#annotations(isEssential);
    const annotations = await (readOnly ? this.#ifPrompt(reading) : reading);
    const findRule = () => firstRule(config.rules, this.#volume);
    const mayMatter = isWatched || config.rules.some(({ limit }) => limit !== undefined);
    const rule = isEssential ? await findRule() : mayMatter ? await this.#ifPrompt(findRule()) : undefined;
    const refusesBadValues = !readOnly && !this.#subject.ignoresBadValues;
    return resolveSettings(config, { rule, attributes, annotations, refusesBadValues }, this.#warn);
  }

  async #viewOf({ hasContextFlag }: Mount, { label, labelBy, idmap }: Settings): Promise<Partial<PodStart>> {
    const wanted = labelBy === "mount" && !hasContextFlag ? label : undefined;
    const isOnlyTarget = (idmap !== "off" || wanted !== undefined) && (await this.#isOnlyTarget());
    if (hasContextFlag) return { context: "any", isOnlyTarget };
    if (wanted === undefined && this.#subject.view?.context === undefined) return { isOnlyTarget };
    const pod = await this.#podIf(wanted === "pod", true);
    const volumes = pod ? await this.#volume.entries() : [];
    return {
      context: await contextFor(wanted, pod, volumes),
      subPaths: pod && subPathsOf(pod, volumes),
      isOnlyTarget,
    };
  }

  /** Whether the driver does not stage, and no second pod can come. kubelet may send ReadWriteOncePod as mode 1. */
  async #isOnlyTarget(): Promise<boolean> {
    const { stagingPath, accessMode, attributes } = this.#publish;
    const { directory } = this.#subject;
    if (stagingPath) return false;
    if (accessMode === singleWriterMode || attributes.get("csi.storage.k8s.io/ephemeral") === "true")
      return true;
    const find = async (): Promise<boolean> =>
      (await this.#volume.pod()).spec.volumes?.some(({ csi, name }) => csi && name === directory) ||
      (await this.#cluster.accessModesOf(directory, this.#signal)).includes("ReadWriteOncePod");
    return this.#cluster.configured && directory !== "" && ((await this.#ifPrompt(find())) ?? false);
  }

  /** A pod that is only `wanted` is done without where the node has no way to the API server. */
  async #podIf(needed: boolean, wanted: boolean): Promise<Pod | undefined> {
    if (!needed && !(wanted && this.#cluster.configured)) return undefined;
    return this.#volume.pod().catch((error) => {
      if (needed || !(error instanceof NoKubeconfig)) throw error;
      return undefined;
    });
  }

  /** kubelet's supportsFSGroup. */
  async #group({ group, fsType }: Mount): Promise<number | undefined> {
    const { fsGroupPolicy } = this.#context.config;
    if (!group || fsGroupPolicy === "None") return undefined;
    if (fsGroupPolicy === "ReadWriteOnceWithFSType" && !(fsType && (await this.#isReadWriteOnce()))) {
      return undefined;
    }
    if (!/^\d{1,10}$/.test(group) || Number(group) > limits.maxId) {
      throw new Refusal("invalid-request", `the mount group ${quote(group)} is no group ID`);
    }
    return Number(group);
  }

  /** kubelet sends only a volume's first access mode, but would have looked at all of them. */
  async #isReadWriteOnce(): Promise<boolean> {
    if (readWriteOnceModes.includes(this.#publish.accessMode)) return true;
    try {
      const { directory } = this.#subject;
      const modes = directory ? await this.#cluster.accessModesOf(directory, this.#signal) : [];
      return modes.includes("ReadWriteOnce") || modes.includes("ReadWriteOncePod");
    } catch (error) {
      if (this.#cluster.configured && !isDenied(error)) throw error;
      const doubt =
        "no group is set, though kubelet would set it if the PersistentVolume also lists ReadWriteOnce";
      this.#warn("VolumeUnreadable", `${doubt}: ${messageOf(error)}`);
      return false;
    }
  }

  /** The pod waits for its claim only where an annotation could change what is done to its files. */
  async #annotations(prepares: boolean): Promise<Claim["annotations"] | undefined> {
    const { config } = this.#context;
    if (!this.#cluster.configured || !this.#subject.reference.uid) return undefined;
    const read = async (): Promise<Claim["annotations"] | undefined> => {
      this.#claim = await this.#volume.claim();
      return this.#claim?.annotations;
    };
    const protects = prepares && config.allowAttributes.some((name) => name !== "track");
    if (!protects && !config.allowAttributes.some((name) => ["track", "limit", "idmap"].includes(name))) {
      // The claim is read only to tell of annotations that are ignored.
      const tell = (annotations?: Claim["annotations"]) =>
        resolveSettings(config, { annotations }, this.#warn);
      if (prepares) read().then(tell, () => {});
      return undefined;
    }
    const annotations = read().catch((error) => {
      if (protects && !isDenied(error)) throw error;
      this.#warn("ClaimUnreadable", `the claim's annotations are not followed: ${messageOf(error)}`);
      return undefined;
    });
    return protects ? annotations : within(settingWaitMs, annotations);
  }

  /** Where the pod can be read, the attributes are not believed: its author may have written them. */
  async #identityOf(pod: Pod | undefined): Promise<PodIdentity | undefined> {
    const { reference, directory } = this.#subject;
    const { uid, name, namespace } = pod ?? (this.#cluster.configured ? {} : reference);
    if (!uid || !name || !namespace) return undefined;
    const identity = {
      namespace,
      name,
      uid,
      claim: pod && (this.#claim?.name ?? onlyClaimOf(pod, directory)),
    };
    if (!pod || identity.claim) return identity;
    // Only the claims tell which of several is this volume. An answer that comes late still serves later events.
    const naming = this.#volume.claim().then((claim) => Object.assign(identity, { claim: claim?.name }));
    await within(
      nameWaitMs,
      naming.catch(() => undefined),
    );
    return identity;
  }

  readonly #warn = (reason: PlanWarning, message: string): void => {
    const { services, metrics } = this.#context;
    services.log.warn({ path: escapeName(this.#publish.targetPath), reason }, message);
    metrics.warned(reason);
    const post = async (pod?: Pod): Promise<void> => {
      const identity = await this.#identityOf(pod);
      if (identity) this.#cluster.podEvents.post(identity, "Warning", reason, message);
    };
    this.#podIf(false, true).then(post, () => {});
  };
}

/** The `context=` that serves a pod under `labelBy: mount`: see `PodStart.context`. `label` is the setting. */
async function contextFor(
  label: string | undefined,
  pod: Pod | undefined,
  volumes: V1Volume[],
): Promise<string | undefined> {
  if (pod && isUnconfined(pod, volumes)) return "any";
  if (label === undefined || pod?.spec.securityContext?.seLinuxChangePolicy === "Recursive") return undefined;
  const inPolicy = (text: string): string => labelInPolicy(canonicalLabel(text));
  const own = pod && (await mountLabelOf(pod, volumes));
  try {
    if (label === "pod") return own && inPolicy(own);
    // A fixed label with categories would deny a pod of any other level.
    const fixed = inPolicy(label);
    return !pod || fixed.endsWith(":s0") || (own && inPolicy(own) === fixed) ? fixed : undefined;
  } catch {
    // The policy does not know the label. The walk says so.
    return undefined;
  }
}

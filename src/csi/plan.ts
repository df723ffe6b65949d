// Decides what a published volume needs, before anything is mounted. Once kubelet delegates, it applies
// none of its own conditions, so they are applied here.
import type { Claim, PodIdentity } from "../kubernetes/cluster.ts";
import { changePolicyOf, fileLabelOf, onlyClaimOf, type Pod, runAsUserOf } from "../kubernetes/pod-spec.ts";
import { PodVolume } from "../kubernetes/pod-volume.ts";
import type { PodReference } from "../kubernetes/pods.ts";
import {
  firstRule,
  ignoredOverrides,
  type OverrideSource,
  type Overrides,
  readOverrides,
  settingsFor,
} from "../kubernetes/settings.ts";
import { isDenied, NoKubeconfig } from "../kubernetes/unreadable.ts";
import { limits, type PrepareRequest } from "../schema/request.ts";
import { within } from "../util/async.ts";
import { messageOf, Refusal } from "../util/errors.ts";
import { escapeName, quote } from "../util/escape.ts";
import type { ProxyContext } from "./context.ts";
import type { PublishRequest } from "./messages.ts";
import type { PlanWarning } from "./metrics.ts";

/** SINGLE_NODE_WRITER, SINGLE_NODE_SINGLE_WRITER and SINGLE_NODE_MULTI_WRITER. */
const readWriteOnceModes = [1, 6, 7];
const kubeletTarget = /\/pods\/([^/]+)\/volumes\/kubernetes\.io~csi\/([^/]+)\/mount\/?$/;
/** The longest that a pod waits for its own name, where only events need it. */
const nameWaitMs = 500;
/** The same for its claim, where that can only ask for tracking. */
const trackWaitMs = 5000;

/** Plain data, so that it can be stored. */
export interface PublishPlan {
  request: PrepareRequest;
  pod?: PodIdentity;
  backgroundAfterSeconds?: number;
  idmap: "off" | "group" | "group-and-owner";
  /** The user on which the containers that mount the volume agree. */
  runAsUser?: number;
  inUserNamespace: boolean;
}

/** Undefined when there is nothing to do. Throws `PodUnreadable`, or a refusal for a bad attribute, group or target. */
export async function planPublish(
  publish: PublishRequest,
  context: ProxyContext,
  signal: AbortSignal,
): Promise<PublishPlan | undefined> {
  if (!publish.mount || publish.readOnly) return undefined;
  return new Planner(publish, context, signal).plan(publish.mount);
}

type Mount = NonNullable<PublishRequest["mount"]>;

class Planner {
  readonly #publish: PublishRequest;
  readonly #context: ProxyContext;
  readonly #signal: AbortSignal;
  readonly #reference: PodReference;
  readonly #directory: string;
  readonly #volume: PodVolume;
  #claim?: Claim;

  constructor(publish: PublishRequest, context: ProxyContext, signal: AbortSignal) {
    const [, uid, directory = ""] = kubeletTarget.exec(publish.targetPath) ?? [];
    const info = (key: string) => publish.attributes.get(`csi.storage.k8s.io/pod.${key}`);
    this.#publish = publish;
    this.#context = context;
    this.#signal = signal;
    this.#reference = { uid, name: info("name"), namespace: info("namespace") };
    this.#directory = directory;
    this.#volume = new PodVolume(context.cluster, this.#reference, directory, signal);
  }

  async plan(mount: Mount): Promise<PublishPlan | undefined> {
    const { config, services } = this.#context;
    const { targetPath: path, attributes } = this.#publish;
    const volume = this.#volume;
    const fromVolume = this.#overridesIn(attributes, "volume attribute");
    const group = await this.#group(mount);
    if (group !== undefined) services.allowedPaths.admit(path);
    // A context= mount gives every file its label already.
    let label = mount.hasContextFlag ? undefined : config.label;
    if (label === "pod") label = await fileLabelOf(await volume.pod(), await volume.entries());
    if (label !== undefined) services.allowedPaths.admit(path);

    const prepares = group !== undefined || label !== undefined;
    const overrides = { ...fromVolume, ...(await this.#overridesOfClaim(prepares)) };
    const track = overrides.track ?? config.track;
    if (!prepares && !track) return undefined;
    const settings = settingsFor(
      config,
      prepares ? await firstRule(config.rules, volume) : undefined,
      overrides,
    );
    const { idmap, backgroundAfterSeconds } = settings;

    let policy = settings.policy === "pod" ? undefined : settings.policy;
    let runAsUser: number | undefined;
    let inUserNamespace = false;
    const needsPod = !policy || settings.owner === "pod";
    const pod = group === undefined ? undefined : await this.#podIf(needsPod, idmap !== "off");
    if (pod) {
      policy ??= changePolicyOf(pod);
      inUserNamespace = pod.spec.hostUsers === false;
      if (settings.owner === "pod" || idmap !== "off") runAsUser = runAsUserOf(pod, await volume.entries());
      if (settings.owner === "pod" && runAsUser === undefined) {
        const why = "the containers that mount the volume do not all name the same runAsUser";
        this.#warn("OwnerUnclear", `the owner is left as it is: ${why}`);
      }
    }

    return {
      request: {
        path,
        group,
        owner: settings.owner === "pod" ? runAsUser : undefined,
        label,
        policy,
        modes: group === undefined ? undefined : settings.modes,
        exclude: settings.exclude,
        allowOutsideLinks: config.allowOutsideLinks || undefined,
        track: track || undefined,
      },
      pod: await within(nameWaitMs, this.#identity()),
      backgroundAfterSeconds,
      idmap,
      runAsUser,
      inUserNamespace,
    };
  }

  /** A pod that is only `wanted` is done without where the node has no way to the API server. */
  async #podIf(needed: boolean, wanted: boolean): Promise<Pod | undefined> {
    if (!needed && !(wanted && this.#context.cluster.configured)) return undefined;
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
    const { cluster } = this.#context;
    try {
      const modes = this.#directory ? await cluster.accessModesOf(this.#directory, this.#signal) : [];
      return modes.includes("ReadWriteOnce") || modes.includes("ReadWriteOncePod");
    } catch (error) {
      if (cluster.configured && !isDenied(error)) throw error;
      const doubt =
        "no group is set, though kubelet would set it if the PersistentVolume also lists ReadWriteOnce";
      this.#warn("VolumeUnreadable", `${doubt}: ${messageOf(error)}`);
      return false;
    }
  }

  #overridesIn(given: Map<string, string>, source: OverrideSource): Overrides {
    const { allowAttributes } = this.#context.config;
    for (const text of ignoredOverrides(given, source, allowAttributes)) this.#warn("IgnoredSetting", text);
    return readOverrides(given, source, allowAttributes);
  }

  /** The pod waits for its claim only where an annotation could change what is done to its files. */
  async #overridesOfClaim(prepares: boolean): Promise<Overrides> {
    const { cluster, config } = this.#context;
    if (!cluster.configured || !this.#reference.uid) return {};
    const read = async (): Promise<Overrides> => {
      this.#claim = await this.#volume.claim();
      return this.#claim ? this.#overridesIn(this.#claim.annotations, "claim's annotation") : {};
    };
    const protects = prepares && config.allowAttributes.some((name) => name !== "track");
    if (!protects && !config.allowAttributes.includes("track")) {
      // Only to tell of annotations that are ignored.
      if (prepares) read().catch(() => {});
      return {};
    }
    const overrides = read().catch((error): Overrides => {
      if (protects && !isDenied(error)) throw error;
      this.#warn("ClaimUnreadable", `the claim's annotations are not followed: ${messageOf(error)}`);
      return {};
    });
    return protects ? overrides : ((await within(trackWaitMs, overrides)) ?? {});
  }

  /** Never rejects. Where the pod can be read, the attributes are not believed: its author may have written them. */
  async #identity(): Promise<PodIdentity | undefined> {
    const { uid, name, namespace } = this.#reference;
    if (!this.#context.cluster.configured)
      return uid && name && namespace ? { namespace, name, uid } : undefined;
    const identify = (pod: Pod): PodIdentity => ({
      namespace: pod.namespace,
      name: pod.name,
      uid: pod.uid,
      claim: this.#claim?.name ?? onlyClaimOf(pod, this.#directory),
    });
    return this.#volume.pod().then(identify, () => undefined);
  }

  #warn(reason: PlanWarning, message: string): void {
    const { services, metrics, podEvents } = this.#context;
    services.log.warn({ path: escapeName(this.#publish.targetPath), reason }, message);
    metrics.warned(reason);
    void this.#identity().then((pod) => pod && podEvents.post(pod, "Warning", reason, message));
  }
}

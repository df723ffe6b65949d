import type { V1PersistentVolumeSpec, V1Pod, V1PodSecurityContext, V1PodSpec } from "@kubernetes/client-node";
import { nodeName } from "./control-plane.ts";
import { eventually } from "./eventually.ts";
import { drivers, type TestNode } from "./node.ts";

const namespace = "default";

export interface VolumeOptions {
  driver?: keyof typeof drivers;
  /** Default: /data/NAME. */
  directory?: string;
  attributes?: Record<string, string>;
  storageClass?: string;
  size?: string;
  accessMode?: "ReadWriteOnce" | "ReadWriteOncePod";
  /** More fields of the PersistentVolume's spec. */
  volume?: V1PersistentVolumeSpec;
}

export interface PodOptions {
  claims: string[];
  readOnlyClaims?: string[];
  /** Over user 1000 and fsGroup 2000. */
  security?: V1PodSecurityContext;
  /** Each claim is mounted at /CLAIM. */
  script?: string;
  /** The part of each claim that is mounted. */
  subPath?: string;
  /** More fields of the pod's spec. */
  spec?: Partial<V1PodSpec>;
}

/** A claim on a directory of the guest, bound as the volume controller would bind it. */
export async function createClaim(node: TestNode, name: string, options: VolumeOptions = {}): Promise<void> {
  const {
    driver = "proxied",
    directory = `/data/${name}`,
    attributes,
    storageClass: storageClassName = "",
  } = options;
  const { core } = node.api;
  const accessModes = [options.accessMode ?? "ReadWriteOnce"];
  const capacity = { storage: options.size ?? "1Gi" };
  const claim = await core.createNamespacedPersistentVolumeClaim({
    namespace,
    body: {
      metadata: { name, annotations: { "pv.kubernetes.io/bind-completed": "yes" } },
      spec: { volumeName: name, storageClassName, accessModes, resources: { requests: capacity } },
    },
  });
  const csi = { driver: drivers[driver], volumeHandle: directory, volumeAttributes: attributes };
  const claimRef = { namespace, name, uid: claim.metadata?.uid };
  await core.createPersistentVolume({
    body: {
      metadata: { name },
      spec: { accessModes, capacity, claimRef, storageClassName, csi, ...options.volume },
    },
  });
  const body = { ...claim, status: { phase: "Bound", capacity } };
  await core.replaceNamespacedPersistentVolumeClaimStatus({ namespace, name, body });
}

export class Pod {
  private constructor(
    private readonly node: TestNode,
    readonly name: string,
    readonly uid: string,
  ) {}

  static async create(node: TestNode, name: string, options: PodOptions): Promise<Pod> {
    const { claims, readOnlyClaims = [], security, script = ":", subPath } = options;
    const body: V1Pod = {
      metadata: { name },
      spec: {
        nodeName,
        hostNetwork: true,
        dnsPolicy: "Default",
        restartPolicy: "Never",
        terminationGracePeriodSeconds: 1,
        securityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000, ...security },
        volumes: claims.map((claimName) => ({
          name: claimName,
          persistentVolumeClaim: { claimName, readOnly: readOnlyClaims.includes(claimName) },
        })),
        containers: [
          {
            name: "main",
            image: "localhost/busybox:test",
            imagePullPolicy: "Never",
            command: ["sh", "-c", `(${script}) 2>&1; echo "exit $?"; exec sleep 9999`],
            volumeMounts: claims.map((claim) => ({ name: claim, mountPath: `/${claim}`, subPath })),
          },
        ],
        ...options.spec,
      },
    };
    const created = await node.api.core.createNamespacedPod({ namespace, body });
    return new Pod(node, name, created.metadata?.uid ?? "");
  }

  async phase(): Promise<string | undefined> {
    return (await this.node.api.core.readNamespacedPod({ namespace, name: this.name })).status?.phase;
  }

  async running(everyMs?: number): Promise<this> {
    const isRunning = async () => (await this.phase()) === "Running";
    await eventually(`pod ${this.name} runs`, isRunning, { everyMs }).catch(async (error) => {
      throw new Error(`${error.message}:\n${(await this.events()).join("\n")}\n${await this.node.logs()}`);
    });
    return this;
  }

  /** What its script printed, ending in "exit STATUS". */
  async output(): Promise<string> {
    await this.running();
    const log = `/var/log/pods/${namespace}_${this.name}_${this.uid}/main/0.log`;
    const script = `until grep -q " exit " ${log}; do sleep 2; done; cut -d " " -f 4- ${log}`;
    return (await this.node.guest.output(script)).trim();
  }

  async events(): Promise<string[]> {
    const fieldSelector = `involvedObject.uid=${this.uid}`;
    const { items } = await this.node.api.core.listNamespacedEvent({ namespace, fieldSelector });
    return items.map(({ message }) => message ?? "");
  }

  async untilEvent(pattern: RegExp): Promise<void> {
    const seen = async () => (await this.events()).some((message) => pattern.test(message));
    await eventually(`pod ${this.name} has an event like ${pattern}`, seen);
  }

  async delete(): Promise<void> {
    await this.node.api.core.deleteNamespacedPod({ namespace, name: this.name });
  }

  /** kubelet removes the object only when it is done with the pod's volumes. */
  async gone(): Promise<void> {
    const isGone = () =>
      this.phase().then(
        () => false,
        (error) => error.code === 404,
      );
    await eventually(`pod ${this.name} is gone`, isGone);
  }

  async mounts(): Promise<string[]> {
    const table = await this.node.guest.output("cat /proc/self/mounts");
    return table.split("\n").filter((line) => line.includes(`/pods/${this.uid}/`));
  }
}

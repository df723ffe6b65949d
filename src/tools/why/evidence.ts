// What the API server can tell of one pod's volumes. Only the pod and its events are needed.
import type {
  CoreV1Event,
  V1CSIDriver,
  V1PersistentVolume,
  V1PersistentVolumeClaim,
  V1Pod,
  V1Volume,
} from "@kubernetes/client-node";
import { type ApiClient, apiPath, requestLimitMs } from "../../platform/kubernetes/client.ts";
import {
  type ClusterFlags,
  connectAsUser,
  listAll,
  objectReader,
  refusalOf,
  withTimeLimit,
} from "../../platform/kubernetes/one-off.ts";
import { claimNameOf, summarize } from "../../platform/kubernetes/pod-spec.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { printable, quote } from "../../platform/util/escape.ts";

export interface VolumeEvidence {
  entry: V1Volume;
  claimName?: string;
  /** Null for a claim that does not exist. Each of these is absent if it could not be read. */
  claim?: V1PersistentVolumeClaim | null;
  persistent?: V1PersistentVolume;
  driver?: V1CSIDriver;
}

export interface Evidence {
  pod: V1Pod;
  /** The oldest first. */
  events: CoreV1Event[];
  volumes: VolumeEvidence[];
  /** volready's pods on the same node. Absent if they could not be listed. */
  agents?: V1Pod[];
}

const unlessDenied = <T>(reading: Promise<T>): Promise<T | undefined> => reading.catch(() => undefined);
const timeOf = ({ lastTimestamp, eventTime }: CoreV1Event): number =>
  new Date(lastTimestamp ?? eventTime ?? 0).getTime();

function readVolumes(client: ApiClient, pod: V1Pod, signal: AbortSignal): Promise<VolumeEvidence[]> {
  const read = objectReader(client, signal);
  const summary = summarize(pod);
  const reads = (pod.spec?.volumes ?? []).map(async (entry): Promise<VolumeEvidence | []> => {
    const claimName = claimNameOf(summary, entry);
    if (!claimName) return entry.csi || entry.emptyDir || entry.hostPath || entry.nfs ? { entry } : [];
    const claimPath = apiPath`/api/v1/namespaces/${summary.namespace}/persistentvolumeclaims/${claimName}`;
    const claim = await unlessDenied(read<V1PersistentVolumeClaim>(claimPath).then((found) => found ?? null));
    const name = claim?.spec?.volumeName;
    if (!name) return { entry, claimName, claim };
    const persistent = await unlessDenied(
      read<V1PersistentVolume>(apiPath`/api/v1/persistentvolumes/${name}`),
    );
    const driverName = persistent?.spec?.csi?.driver;
    if (!driverName) return { entry, claimName, claim, persistent };
    const driver = await unlessDenied(
      read<V1CSIDriver>(apiPath`/apis/storage.k8s.io/v1/csidrivers/${driverName}`),
    );
    return { entry, claimName, claim, persistent, driver };
  });
  return Promise.all(reads).then((volumes) => volumes.flat());
}

async function readWith(client: ApiClient, namespace: string, name: string): Promise<Evidence> {
  const signal = withTimeLimit(undefined, requestLimitMs);
  const what = `pod ${quote(`${namespace}/${name}`)}`;
  const pod = await client
    .request<V1Pod>(
      { path: apiPath`/api/v1/namespaces/${namespace}/pods/${name}`, what, explain: true },
      signal,
    )
    .catch((error) => {
      const remedy = `\`kubectl get pods -n ${namespace}\` lists them`;
      throw error.status === 404 ? new Refusal("not-found", `there is no ${what}`, { remedy }) : error;
    });
  const ofPod = { fieldSelector: `involvedObject.uid=${pod.metadata?.uid}` };
  const node = pod.spec?.nodeName;
  const ofAgents = {
    labelSelector: "app.kubernetes.io/name=volready",
    fieldSelector: `spec.nodeName=${node}`,
  };
  const [events, volumes, agents] = await Promise.all([
    listAll<CoreV1Event>(client, apiPath`/api/v1/namespaces/${namespace}/events`, ofPod, signal),
    readVolumes(client, pod, signal),
    node ? unlessDenied(listAll<V1Pod>(client, "/api/v1/pods", ofAgents, signal)) : undefined,
  ]);
  return { pod, events: events.sort((a, b) => timeOf(a) - timeOf(b)), volumes, agents };
}

/** Anyone who may create an event can write its text, so no string of the result holds a control character. */
export async function readEvidence(namespace: string, name: string, flags: ClusterFlags): Promise<Evidence> {
  const client = await connectAsUser(flags);
  try {
    const text = JSON.stringify(await readWith(client, namespace, name));
    return JSON.parse(text, (_, value: unknown) => (typeof value === "string" ? printable(value) : value));
  } catch (error) {
    throw refusalOf(error, "use a kubeconfig that may get the pod, and list the events of its namespace");
  } finally {
    client.close();
  }
}

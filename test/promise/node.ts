// A node for pods that are only specs: the proxy, the test driver, and an API server that knows the pods.
import { mkdirSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { behaveAs, type ProfileName } from "../csi/profiles.ts";
import { encode, type Message, methods } from "../csi/protocol.ts";
import { callRaw, type Reply, startRig } from "../csi/rig.ts";
import { startApiServer } from "../kubernetes/api-server.ts";
import type { DaemonOptions } from "../support/daemon.ts";
import { until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { type PodSpec, setUpAsKubelet } from "./kubelet.ts";

export type Node = Awaited<ReturnType<typeof startNode>>;
export type Pod = ReturnType<Node["schedule"]>;

/** As kubelet, repeats a call until it hears OK. */
async function insist(call: () => Promise<Reply>): Promise<void> {
  let details = "";
  await until("the call succeeds", async () => {
    const reply = await call();
    details = `${reply.code}: ${reply.details}`;
    return reply.code === "OK";
  }).catch(() => {
    throw new Error(details);
  });
}

/** A stage doubles the mounts and matters only to a view, so by default the driver stages only for one. */
export async function startNode(
  scratch: Scratch,
  proxy: Message = {},
  config: Message = {},
  profileName: ProfileName = proxy.idmap === undefined ? "does not stage" : "stages at the path",
  options: DaemonOptions = {},
) {
  const api = await startApiServer(scratch);
  const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
  const rig = await startRig(scratch, { policy: "pod", ...proxy }, { kubernetes, ...config }, options);
  const profile = behaveAs(rig.driver, profileName);
  const stages = profile.declaresStaging;
  /** By directory. `pods` holds the targets for which kubelet keeps the volume staged. */
  const volumes = new Map<string, { name: string; stage: string; isStaged: boolean; pods: Set<string> }>();

  function volumeOf(directory: string) {
    if (!volumes.has(directory)) {
      const name = `pv${volumes.size}`;
      api.addClaim(name, { volumeName: name });
      const spec = { accessModes: ["ReadWriteOnce"], csi: { driver: "test", volumeHandle: directory } };
      api.objects.set(`/api/v1/persistentvolumes/${name}`, { metadata: { name }, spec });
      volumes.set(directory, {
        name,
        stage: `${rig.home}/plugins/${name}/globalmount`,
        isStaged: false,
        pods: new Set(),
      });
    }
    return volumes.get(directory);
  }

  /** A new pod that claims `directory`. */
  function schedule(directory: string, spec: PodSpec) {
    const { user, fsGroup, policy, readOnly, hostUsers } = spec;
    const volume = volumeOf(directory);
    const metadata = api.addPod(
      {
        hostUsers,
        securityContext: { runAsUser: user, runAsGroup: user, fsGroup, fsGroupChangePolicy: policy },
        volumes: [{ name: "data", persistentVolumeClaim: { claimName: volume.name, readOnly } }],
        containers: [{ name: "main", volumeMounts: [{ name: "data", mountPath: "/data" }] }],
      },
      "default",
      { phase: "Pending" },
    );
    const runContainer = () => {
      const state = { running: { startedAt: new Date().toISOString() } };
      api.changePod(metadata, { status: { phase: "Running", containerStatuses: [{ state }] } });
    };
    const { uid, name, namespace } = metadata;
    const target = `${rig.home}/pods/${uid}/volumes/kubernetes.io~csi/${volume.name}/mount`;
    const requestWith = (method: "stage" | "publish", group?: number) => ({
      secrets: method === "stage" ? profile.stageSecrets : undefined,
      volumeId: directory,
      stagingTargetPath: stages ? volume.stage : "",
      targetPath: target,
      volumeCapability: { mount: { volumeMountGroup: `${group ?? ""}` }, accessMode: { mode: 1 } },
      readonly: readOnly,
      volumeContext: { "csi.storage.k8s.io/pod.name": name, "csi.storage.k8s.io/pod.namespace": namespace },
    });

    async function setUp(call: (method: "stage" | "publish") => Promise<Reply>): Promise<Reply> {
      volume.pods.add(target);
      if (stages && !volume.isStaged) {
        mkdirSync(volume.stage, { recursive: true });
        const reply = await call("stage");
        if (reply.code !== "OK") return reply;
        volume.isStaged = true;
      }
      return call("publish");
    }

    const publish = (timeoutMs?: number) =>
      setUp((method) => rig.call(method, requestWith(method, fsGroup), { timeoutMs }));

    /** What kubelet does while volready is away: it calls the driver itself. */
    const publishDirectly = () =>
      setUp((method) =>
        callRaw(rig.upstream, methods[method].path, encode(methods[method].request, requestWith(method))),
      );

    return {
      name,
      target,
      metadata,
      requestWith,
      /** Where the driver mounts the volume when it stages. */
      stage: profile.stagesAt?.(volume.stage, directory) ?? volume.stage,
      publish,
      publishDirectly,
      start: () => insist(publish).then(runContainer),
      async startWithoutVolready(): Promise<void> {
        await insist(publishDirectly);
        if (fsGroup !== undefined && !readOnly) setUpAsKubelet(target, spec);
        runContainer();
      },
      async stop(): Promise<void> {
        await insist(() => rig.call("unpublish", { volumeId: directory, path: target }));
        api.deletePod(metadata);
        if (!volume.pods.delete(target) || volume.pods.size > 0 || !stages) return;
        await insist(() => rig.call("unstage", { volumeId: directory, path: volume.stage }));
        volume.isStaged = false;
      },
      /** The message of its first event with this reason, once there is one. */
      event: (reason: string): Promise<string> =>
        until(
          `the event ${reason}`,
          () =>
            api.events.find((event) => event.reason === reason && event.involvedObject.uid === uid)?.message,
        ),
    };
  }

  const isIdle = async (): Promise<boolean> =>
    (await rig.jobs()).every(({ state }) => state !== "queued" && state !== "running");

  // Listing many jobs is work for the daemon, so it is not asked often.
  const untilIdle = () =>
    until("every job has ended", async () => (await isIdle()) || sleep(100, false), 300_000);

  return { api, rig, profile, schedule, isIdle, untilIdle };
}

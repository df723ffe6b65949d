// The real daemon between a stand-in runtime and a stand-in API server, on real directories.
import { randomUUID } from "node:crypto";
import { mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { type Json, startDaemon } from "../support/daemon.ts";
import { until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { serveObjects } from "./objects.ts";
import { containerStates, Runtime } from "./runtime.ts";

export type Rig = Awaited<ReturnType<typeof startRig>>;

/** `disk` is where the claims and kubelet's directory lie. */
export async function startRig(
  scratch: Scratch,
  nri: Json = {},
  { disk = scratch.dir(), env, wrapper, ...more }: Json = {},
) {
  const [home, storage, kubeletDir] = [scratch.dir(), scratch.dir(disk), scratch.dir(disk)];
  const api = await serveObjects(scratch);
  const runtime = new Runtime(join(home, "nri.sock"));
  /** By sandbox: the pods that the runtime has, with their containers. */
  const sandboxes = new Map<string, { pods: object[]; containers: object[] }>();
  runtime.listing = () => [...sandboxes.values(), { pods: [], containers: [] }];
  await runtime.listen();
  scratch.defer(() => runtime.close());
  const config = {
    kubeletDir,
    allowedPaths: [`${kubeletDir}/pods/*/volumes/*/*`, `${storage}/*`],
    kubernetes: { kubeconfig: api.kubeconfig, nodeName: "node-one" },
    nri: { socket: runtime.path, storageClasses: ["local-path"], ...nri },
    quota: { scanIntervalSeconds: 0.2, walkIntervalSeconds: 0.2, walkSharePercent: 50 },
    ...more,
  };

  /** A claim that is bound to a new hostPath volume, unless `volume` says otherwise. */
  function claim(volume: Json = {}, annotations = {}) {
    const name = `claim-${randomUUID()}`;
    const path = scratch.dir(storage);
    const spec = {
      storageClassName: "local-path",
      capacity: { storage: "1Mi" },
      claimRef: { namespace: "default", name },
      hostPath: { path },
      ...volume,
    };
    const volumeName = `pv-${name}`;
    api.objects.set(`/api/v1/persistentvolumes/${volumeName}`, { spec });
    api.objects.set(`/api/v1/namespaces/default/persistentvolumeclaims/${name}`, {
      metadata: { name, annotations },
      spec: { volumeName, storageClassName: spec.storageClassName },
    });
    const entry = { name: volumeName, persistentVolumeClaim: { claimName: name } };
    return { name, path: spec.hostPath?.path ?? path, volumeName, spec, entry };
  }

  /** Its container `main` mounts every volume, as user 1000 with fsGroup 2000. */
  function pod(volumes: Json[], spec: Json = {}, annotations = { "kubernetes.io/config.source": "api" }) {
    const uid = randomUUID();
    const metadata = { namespace: "default", name: `pod-${uid}`, uid };
    const address = `/api/v1/namespaces/default/pods/${metadata.name}`;
    api.objects.set(address, {
      metadata,
      spec: {
        securityContext: { runAsUser: 1000, fsGroup: 2000 },
        volumes: volumes.map((volume) => volume.entry ?? volume),
        containers: [
          { name: "main", volumeMounts: volumes.map((volume) => ({ name: (volume.entry ?? volume).name })) },
        ],
        ...spec,
      },
    });
    const directory = `${kubeletDir}/pods/${metadata.uid}`;
    const pathOf = (plugin: string, name: string) => `${directory}/volumes/kubernetes.io~${plugin}/${name}`;
    const sources = volumes.map(
      (volume) => volume.path ?? volume.hostPath?.path ?? pathOf("empty-dir", volume.name),
    );
    for (const { emptyDir, name } of volumes)
      if (emptyDir) mkdirSync(pathOf("empty-dir", name), { recursive: true });
    const mounts = [
      { destination: "/proc", source: "proc" },
      { destination: "/etc/hostname", source: "/var/lib/containerd/sandboxes/hostname" },
      { destination: "/var/run/secrets", source: pathOf("projected", "token") },
      ...sources.map((source, at) => ({ destination: `/data${at}`, source })),
    ];
    const sandbox = { ...metadata, id: randomUUID(), annotations };
    /** By container: the users that the runtime names. */
    const users: Json = {};
    const container = (name: string) => ({
      podSandboxId: sandbox.id,
      name,
      mounts,
      user: users[name],
      env: ["PASSWORD=hunter2"],
    });
    const listed = { pods: [sandbox], containers: [] as object[] };
    const create = (name = "main") =>
      runtime.call("CreateContainer", { pod: sandbox, container: container(name) });
    const events = (reason?: string) =>
      api.events.filter(
        (event) => event.involvedObject.uid === metadata.uid && (!reason || event.reason === reason),
      );

    const self = {
      ...metadata,
      sandbox,
      users,
      pathOf,
      create,
      events,
      event: (reason: string) => until(`the event ${reason}`, () => events(reason)[0]?.message),
      runSandbox() {
        sandboxes.set(sandbox.id, listed);
        return runtime.call("StateChange", { event: 1, pod: sandbox });
      },
      /** As the runtime does while no plugin is connected. */
      startUnseen(names = ["main"]) {
        sandboxes.set(sandbox.id, listed);
        listed.containers = names.map((name) => ({ ...container(name), state: containerStates.running }));
      },
      /** Tries again for as long as it is held, as kubelet does. */
      async start(names = ["main"]) {
        await self.runSandbox();
        for (const name of names)
          await until("the container is let through", async () => (await create(name)).code === 0, 600_000);
        self.startUnseen(names);
        return self;
      },
      async remove() {
        sandboxes.delete(sandbox.id);
        const answers = [await runtime.call("StopPodSandbox", { pod: sandbox })];
        rmSync(directory, { recursive: true, force: true });
        answers.push(await runtime.call("StateChange", { event: 3, pod: sandbox }));
        api.objects.delete(address);
        return answers;
      },
    };
    return self;
  }

  const rig = {
    api,
    runtime,
    storage,
    claim,
    pod,
    daemon: await startDaemon(config, { home, env, wrapper }),
    volumes: async (): Promise<Json[]> => (await rig.daemon.call("GET", "/v1/volumes")).body.volumes,
    series: async () =>
      (await rig.daemon.metrics()).split("\n").filter((line) => /^volready_volume_\w+\{path=/.test(line)),
    async startDaemon() {
      const before = runtime.registrations;
      rig.daemon = await startDaemon(config, { home, env, wrapper });
      await runtime.connected(before + 1);
    },
  };
  scratch.defer(() => rig.daemon.kill("SIGKILL"));
  await runtime.connected();
  return rig;
}

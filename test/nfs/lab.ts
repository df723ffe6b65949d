// A guest that is both an NFS server and its clients, with a daemon and a CSI driver running.
//
//   const volume = await lab.volume("mkdir d; touch d/f");    // made on the server, in volume.server
//   const path = await lab.mount(volume, "4.2");              // caches of its own, as on another node
//   await lab.library("prepare", { path, group: 2000 });      // or lab.publish, lab.cli
//   await lab.groupsIn(volume.server);                        // what the server holds
//
// Node takes seconds to start here, so keep `cli` for what only a process of its own can show.
import { randomUUID } from "node:crypto";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { build } from "esbuild";
import { cached } from "../guest/cache.ts";
import { Guest, quote } from "../guest/guest.ts";
import type { Json } from "../support/daemon.ts";

export const versions = ["3", "4.2"] as const;
export type Version = (typeof versions)[number];

export interface Volume {
  /** Its directory on the server's own filesystem. */
  server: string;
}

export interface MountOptions {
  /** Default: a new directory in /mnt. */
  at?: string;
  /** More mount options. With `sharecache`, it is one more mount on the node that has the others of that kind. */
  options?: string;
}

export const daemonSocket = "/run/volready.sock";
export const daemonStateDir = "/var/lib/volready";
const proxySocket = "/run/proxy.sock";

const config = {
  socket: daemonSocket,
  stateDir: daemonStateDir,
  allowedPaths: ["/mnt", "/var/lib/kubelet/pods/*/volumes/*/*"],
  csi: [
    { listen: proxySocket, upstream: "/run/driver.sock", fsGroupPolicy: "File", policy: "on-root-mismatch" },
  ],
};

const curl = (socket: string, method: string, route: string, body?: unknown): string =>
  `curl -sS --unix-socket ${socket} -X ${method} ${quote(`http://x${route}`)}` +
  (body === undefined ? "" : ` --json ${quote(JSON.stringify(body))}`);

export class NfsLab {
  #names = 0;

  private constructor(readonly guest: Guest) {}

  static async boot({ cpus = 1 } = {}): Promise<NfsLab> {
    const guest = await Guest.boot({
      cpus,
      disks: [256, 64],
      memoryMiB: 1536,
      modules: ["nfsd", "nfsv3", "nfsv4", "sch_netem"],
      mounts: { "/nfs": await cached("nfs", join(import.meta.dirname, "../guest/recipes/nfs.sh")) },
    });
    const lab = new NfsLab(guest);
    await lab.#start().catch(async (error) => {
      await guest.stop();
      throw error;
    });
    return lab;
  }

  async #start(): Promise<void> {
    await writeFile(join(this.guest.share, "config.yaml"), JSON.stringify(config));
    await build({
      entryPoints: [join(import.meta.dirname, "inside/agent.ts")],
      outfile: join(this.guest.share, "agent.cjs"),
      bundle: true,
      platform: "node",
    });
    await this.sh(`
      bash /volready/test/nfs/inside/server.sh
      node /share/agent.cjs > /tmp/agent.log 2>&1 &
      agent=$!
      volready serve --config /share/config.yaml > /tmp/daemon.log 2>&1 &
      until [ -S /run/agent.sock ] && grep -q '"msg":"ready"' /tmp/daemon.log; do
        kill -0 $agent && kill -0 $! || { cat /tmp/*.log; exit 1; }
        sleep 0.5
      done`);
  }

  /** The output of a script that must succeed. */
  sh(script: string): Promise<string> {
    return this.guest.output(script, { timeoutMs: 15 * 60_000 });
  }

  /** A new directory on the server, which `fill` is run in. */
  async volume(fill = "", { squashed = false } = {}): Promise<Volume> {
    const server = `/export/${squashed ? "squashed" : "open"}/v${++this.#names}`;
    await this.sh(`mkdir ${server}; cd ${server}\n${fill}`);
    return { server };
  }

  /** Returns the mount point. The mount shares no cache and no lock with any other, as on another node. */
  async mount({ server }: Volume, version: Version, { at, options }: MountOptions = {}): Promise<string> {
    const point = at ?? `/mnt/m${++this.#names}`;
    const [path, own] =
      version === "3"
        ? [server, "nolock,mountproto=tcp"]
        : [server.slice("/export".length), "clientaddr=127.0.0.1"];
    const all = [`vers=${version},addr=127.0.0.1,proto=tcp,nosharecache`, own, options].filter(Boolean);
    await this.sh(`mkdir -p ${point}; mount -i -t nfs -o ${all.join(",")} 127.0.0.1:${path} ${point}`);
    return point;
  }

  /** Runs `work` with each round trip to the server taking this long. */
  async withRoundTrip<T>(milliseconds: number, work: () => Promise<T>): Promise<T> {
    await this.sh(`tc qdisc replace dev lo root netem delay ${milliseconds / 2}ms limit 100000`);
    return work().finally(() => this.sh("tc qdisc del dev lo root"));
  }

  /** The NFS operations that a mount sent during `work`, by name (`GETATTR`), and their sum as `all`. */
  async count<T>(mountPoint: string, work: () => Promise<T>) {
    const before = await this.#operationsOf(mountPoint);
    const result = await work();
    const operations: Record<string, number> & { all: number } = { all: 0 };
    for (const [name, total] of await this.#operationsOf(mountPoint)) {
      operations[name] = total - (before.get(name) ?? 0);
      operations.all += operations[name];
    }
    return { result, operations };
  }

  async #operationsOf(mountPoint: string): Promise<Map<string, number>> {
    const devices = (await this.sh("cat /proc/self/mountstats")).split(/^device /m);
    const text = devices.findLast((device) => device.includes(` mounted on ${mountPoint} `));
    if (text === undefined) throw new Error(`nothing is mounted on ${mountPoint}`);
    return new Map([...text.matchAll(/^\s*([A-Z_]+): (\d+)/gm)].map(([, name, n]) => [`${name}`, Number(n)]));
  }

  /** The distinct groups of a tree's entries, by `find`. */
  async groupsIn(path: string): Promise<number[]> {
    return (await this.sh(`find ${path} -printf '%G\\n' | sort -un`)).trim().split("\n").map(Number);
  }

  /** `volready ARGS --json`, with its exit status. */
  async cli(args: string): Promise<{ status: number; stderr: string; result: Json }> {
    const { status, stdout, stderr } = await this.guest.run(
      `NODE_COMPILE_CACHE=/tmp/node-cache volready ${args} --json`,
    );
    return { status, stderr, result: stdout ? JSON.parse(stdout) : undefined };
  }

  /**
   * Starts `volready prepare PATH --group GROUP FLAGS` and stops its process once the server has a file with
   * that group. The flags must slow the walk down enough for that.
   */
  async stoppedMidWalk({ server }: Volume, path: string, group: number, flags: string) {
    const output = `/tmp/walk${++this.#names}`;
    const pid = await this.sh(`
      NODE_COMPILE_CACHE=/tmp/node-cache volready prepare ${path} --group ${group} ${flags} \\
        --json > ${output} 2> ${output}.err &
      until [ -n "$(find ${server} -type f -gid ${group} -print -quit)" ]; do
        kill -0 $! || { cat ${output}* >&2; exit 1; }
        sleep 0.2
      done
      kill -STOP $!; printf $!`);
    const untilEnded = `while grep -qs '^State:.[^Z]' /proc/${pid}/task/*/status; do sleep 0.2; done`;
    return {
      resume: () => this.sh(`kill -CONT ${pid}`),
      kill: () => this.sh(`kill -KILL ${pid}; ${untilEnded}`),
      finish: () => this.#json(`kill -CONT ${pid}; ${untilEnded}; cat ${output}`),
    };
  }

  /** Calls a function of the library. What it throws comes back as `{ error: { code, message } }`. */
  library(name: string, ...args: unknown[]): Promise<Json> {
    return this.#json(curl("/run/agent.sock", "POST", "/library", [name, ...args]));
  }

  /** Publishes a directory through the proxy, for a new pod under OnRootMismatch. The driver bind-mounts it. */
  async publish(directory: string, group: number) {
    const target = `/var/lib/kubelet/pods/${randomUUID()}/volumes/kubernetes.io~csi/pv/mount`;
    const call = (method: string, request: Json) =>
      this.#json(curl("/run/agent.sock", "POST", "/csi", [proxySocket, method, request]));
    const { code, details } = await call("publish", {
      volumeId: directory,
      targetPath: target,
      volumeCapability: { mount: { volumeMountGroup: `${group}` }, accessMode: { mode: 5 } },
    });
    return {
      code,
      details,
      target,
      unpublish: () => call("unpublish", { volumeId: directory, path: target }),
    };
  }

  async #json(command: string): Promise<Json> {
    return JSON.parse(await this.sh(command));
  }
}

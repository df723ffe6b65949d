// A one-node cluster: the control plane on loopback, and kubelet, containerd, two test drivers and volready
// in a guest. Pods reach a directory of the guest through the `direct` driver or the `proxied` one.
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";
import { stringify } from "yaml";
import { cached } from "../guest/cache.ts";
import { Guest, whyNoGuest } from "../guest/guest.ts";
import { cliPath } from "../support/cli.ts";
import { fuseProgram } from "../support/fuse.ts";
import type { Scratch } from "../support/scratch.ts";
import { addressInGuest, type ControlPlane, nodeName, startControlPlane } from "./control-plane.ts";
import { eventually, patienceMs } from "./eventually.ts";

export const drivers = { direct: "direct.csi.test", proxied: "proxied.csi.test" } as const;
export const hostPrograms = ["micromamba", "openssl", "runc", "g++", "getfattr", "chattr", "curl"];
export const guestNeed = (): string | undefined => whyNoGuest();

/** The guest's clock counts instructions, at one a nanosecond. So its timers cannot swamp it on a busy host. */
const countedClock = ["-icount", "shift=0"];

const here = (path: string) => join(import.meta.dirname, path);
export const kubernetesPrograms = (): Promise<string> => cached("kubernetes", here("recipes/programs.sh"));
const containerdWithNri = (): Promise<string> => cached("containerd", here("recipes/containerd.sh"));

const daemonConfig = (proxy: object = {}) => ({
  kubernetes: { kubeconfig: "/share/kubeconfig", nodeName },
  csi: [
    {
      listen: `/var/lib/kubelet/plugins/${drivers.proxied}/volready.sock`,
      upstream: `/var/lib/kubelet/plugins/${drivers.proxied}/csi.sock`,
      fsGroupPolicy: "File",
      policy: "pod",
      label: "pod",
      allowAttributes: ["track"],
      ...proxy,
    },
  ],
});

export class TestNode {
  private constructor(
    readonly guest: Guest,
    readonly api: ControlPlane,
  ) {}

  /** Everything stops when `scratch` is disposed of. On a busy host, a second CPU makes the guest slower. */
  static async start(scratch: Scratch, { cpus = 1 } = {}): Promise<TestNode> {
    const node = await TestNode.boot(scratch, { cpus });
    await node.#explained(node.#startDriversAndDaemon());
    return node;
  }

  /**
   * A node that runs neither the drivers nor volready yet. `nic` holds more options for QEMU's `-nic`.
   * With `joins`, it is one more node of a cluster that has its own driver.
   */
  static async boot(
    scratch: Scratch,
    {
      cpus = 1,
      controllers = false,
      kubeletFlags = "",
      nic = "",
      apiServerFlags = {},
      nri = false,
      joins = undefined as { api: ControlPlane; name: string } | undefined,
    } = {},
    { kernelArgs = [] as string[], qemuArgs = [] as string[], mounts = {}, beforeJoining = ":" } = {},
  ): Promise<TestNode> {
    const programs = await kubernetesPrograms();
    const api = joins?.api ?? (await startControlPlane(scratch, programs, { controllers, apiServerFlags }));
    // With restrict=on, the API server's port is all that the guest can reach.
    const relay = [api.port, 443]
      .map((port) => `guestfwd=tcp:${addressInGuest}:${port}-cmd:busybox nc 127.0.0.1 ${api.port}`)
      .join();
    // QEMU counts the instructions of one CPU only.
    const clock = cpus === 1 ? countedClock : [];
    const booting = Guest.boot({
      cpus,
      memoryMiB: 2048,
      disks: [4096, 2048],
      kernelArgs,
      mounts: { ...mounts, "/programs": programs, ...(nri && { "/containerd": await containerdWithNri() }) },
      modules: ["virtio_net"],
      qemuArgs: [
        "-nic",
        `user,model=virtio-net-pci,restrict=on,ipv6=off,${relay}${nic}`,
        ...clock,
        ...qemuArgs,
      ],
    });
    scratch.defer(async () => (await booting.catch(() => undefined))?.stop());
    const [guest] = await Promise.all([booting, api.ready]);
    const node = new TestNode(guest, api);
    await guest.output(beforeJoining);
    if (!joins) await node.#declareDrivers();
    await node.#explained(node.#join(joins?.name ?? nodeName, kubeletFlags));
    return node;
  }

  /** `proxy` holds further keys for the proxy, and `config` replaces whole keys of the config. */
  async startDaemon(proxy?: object, config?: object): Promise<void> {
    writeFileSync(join(this.guest.share, "volready.yaml"), stringify({ ...daemonConfig(proxy), ...config }));
    await this.guest.output(
      `
      node /opt/volready/dist/cli.cjs serve --config /share/volready.yaml 2> /var/log/volready.log &
      echo $! > /run/volready.pid
      until sleep 2; [[ $(< /var/log/volready.log) == *'"msg":"ready"'* ]]; do kill -0 $!; done`,
      { timeoutMs: patienceMs },
    );
  }

  async killDaemon(): Promise<void> {
    await this.guest.output("kill -KILL $(cat /run/volready.pid)");
  }

  askDaemon(route: string): Promise<string> {
    return this.guest.output(`curl -sSf --unix-socket /run/volready/volready.sock http://localhost${route}`);
  }

  async logs(): Promise<string> {
    return (await this.guest.run("tail -n 15 /var/log/*.log | cut -c -1000")).stdout;
  }

  #explained(step: Promise<void>): Promise<void> {
    return step.catch(async (error) => {
      throw new Error(`the node did not come up:\n${await this.logs()}`, { cause: error });
    });
  }

  async #join(name: string, kubeletFlags: string): Promise<void> {
    const { guest, api } = this;
    writeFileSync(join(guest.share, "kubeconfig"), api.kubeconfigOf(name));
    copyFileSync(fuseProgram(), join(guest.share, "faultfs"));
    // One file each: the guest would spend minutes fetching the libraries' thousands of files from a busy host.
    await build({
      entryPoints: { drivers: here("inside/drivers.ts"), cli: cliPath },
      outdir: guest.share,
      outExtension: { ".js": ".cjs" },
      bundle: true,
      minifyWhitespace: true,
      legalComments: "none",
      platform: "node",
      logLevel: "error",
    });
    await guest.output(
      `bash /volready/test/kubelet/inside/start-node.sh --hostname-override=${name} ${kubeletFlags}`,
    );
  }

  async #declareDrivers(): Promise<void> {
    for (const name of Object.values(drivers)) {
      const spec = { attachRequired: false, fsGroupPolicy: "File" };
      await this.api.storage.createCSIDriver({ body: { metadata: { name }, spec } });
    }
  }

  async #startDriversAndDaemon(): Promise<void> {
    await this.guest.output("node /share/drivers.cjs &> /var/log/drivers.log &");
    await this.startDaemon();
    await eventually("kubelet has registered both drivers", async () => {
      const { spec } = await this.api.storage.readCSINode({ name: nodeName });
      return spec.drivers.length === 2;
    });
  }
}

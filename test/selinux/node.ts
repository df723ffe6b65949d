// The kubelet guest with SELinux enforcing, and a driver that stages. Each volume is a disk of its own.
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";
import { cached } from "../guest/cache.ts";
import { nodeName } from "../kubelet/control-plane.ts";
import { eventually, patienceMs } from "../kubelet/eventually.ts";
import { drivers, TestNode } from "../kubelet/node.ts";
import { createClaim, Pod, type PodOptions, type VolumeOptions } from "../kubelet/workloads.ts";
import { chart, helm } from "../packages/helm.ts";
import { buildRelease } from "../packages/release.ts";
import { type DiskType, imageOf, mountDisk, unmount } from "../support/mounts.ts";
import { shell } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";

const here = (path: string) => join(import.meta.dirname, path);

export const labelAt = (level: string): string => `system_u:object_r:container_file_t:${level}`;

export interface Disk {
  type: DiskType;
  /** Fills it, on the host. */
  script: string;
  /** Makes a claim of the disk's name on this driver. volready attaches only to `proxied`. */
  driver?: keyof typeof drivers;
  accessMode?: VolumeOptions["accessMode"];
}

/** Leaves a tree as kubelet and the runtime would have, for a pod of group 2000 at this level. */
export const usedAt = (level: string): string => `
  chgrp -R 2000 .; chmod -R ug+rwX,o= .; find . -type d -exec chmod g+s {} +
  find . -exec setfattr -n security.selinux -v ${labelAt(level)} {} +`;

// These only spare the emulated CPU.
const kubeletFlags = [
  "--volume-stats-agg-period=-1s --housekeeping-interval=10m --eviction-hard=",
  "--local-storage-capacity-isolation=false --cgroups-per-qos=false --enforce-node-allocatable=",
].join(" ");

/** What the chart's `selinux` and `fastStarts` set. */
const settings = {
  policy: "pod",
  label: "pod",
  labelBy: "mount",
  idmap: "group",
  backgroundAfterSeconds: 0.5,
};

function attach(scratch: Scratch, [name, { type, script }]: [string, Disk], index: number): string[] {
  const point = mountDisk(scratch, type);
  shell(point, script);
  unmount(point);
  // A late slot leaves vda and vdb to the node's own disks.
  const device = `virtio-blk-pci,drive=${name},serial=${name},addr=${(0x10 + index).toString(16)}`;
  return ["-drive", `file=${imageOf(point)},format=raw,if=none,id=${name},cache=unsafe`, "-device", device];
}

export class SelinuxNode {
  private constructor(
    readonly node: TestNode,
    private readonly scratch: Scratch,
  ) {}

  /** volready does not run yet. The chart needs `controllers`. */
  static async boot(
    scratch: Scratch,
    disks: Record<string, Disk>,
    { controllers = false } = {},
  ): Promise<SelinuxNode> {
    const node = await TestNode.boot(
      scratch,
      // That containerd is the newer one, which writes only the labels that differ.
      { controllers, kubeletFlags, nri: true },
      {
        kernelArgs: ["security=selinux"],
        qemuArgs: Object.entries(disks).flatMap((disk, index) => attach(scratch, disk, index)),
        mounts: { "/policy": await cached("policy", here("recipes/policy.sh"), [here("inside/policy.cil")]) },
        beforeJoining: "bash /volready/test/selinux/inside/enforce.sh",
      },
    );
    await build({
      entryPoints: [here("inside/driver.ts"), here("inside/mount-anew.ts")],
      outdir: node.guest.share,
      outExtension: { ".js": ".cjs" },
      bundle: true,
      minifyWhitespace: true,
      define: { "import.meta.dirname": '"/opt/volready/dist"' },
      platform: "node",
      logLevel: "error",
    });
    const self = new SelinuxNode(node, scratch);
    // Pods may use no unlabelled file, and their images are here.
    await self.shell("chcon -R -t node_file_t /var/lib/containerd");
    // As in a pod, the driver has a mount namespace of its own, whose mounts are peers of kubelet's.
    await self.shell("unshare -m --propagation unchanged node /share/driver.cjs &> /var/log/driver.log &");
    for (const [name, { driver, accessMode }] of Object.entries(disks)) {
      if (driver) await createClaim(node, name, { driver, accessMode, directory: `/dev/disk/${name}` });
    }
    await eventually("kubelet has registered both drivers", async () => {
      return (await node.api.storage.readCSINode({ name: nodeName })).spec.drivers.length === 2;
    }).catch((error) => self.explain(error));
    return self;
  }

  async shell(script: string): Promise<string> {
    return (await this.node.guest.output(script, { timeoutMs: patienceMs })).trim();
  }

  async explain(error: Error): Promise<never> {
    const logs = await this.node.guest.run(`tail -n 20 /var/log/*.log /var/log/pods/*/*/*.log | cut -c -600
      dmesg | grep -E 'avc|SELinux' | tail`);
    throw new Error(`${error.message}\n${logs.stdout}`);
  }

  async startDaemon(overrides: object = {}): Promise<void> {
    await this.node.startDaemon({}, { csi: [{ driver: drivers.proxied, ...settings, ...overrides }] });
    await this.attached();
  }

  async stopDaemon(): Promise<void> {
    await this.shell(
      "pid=$(< /run/volready.pid); kill $pid; while grep -qs '^State:.[^Z]' /proc/$pid/status; do sleep 1; done",
    );
  }

  /** `killed` resolves once the daemon has died at its next system call of this name. */
  async killDaemonAt(call: string): Promise<{ killed: Promise<unknown> }> {
    const pid = await this.shell("pgrep -nf ' serve --config '");
    const killed =
      this.shell(`strace -f -p ${pid} -o /tmp/trace -e trace=${call} -e inject=${call}:signal=KILL
      grep -q 'killed by SIGKILL' /tmp/trace`);
    await this.shell(`while grep -q '^TracerPid:.0' /proc/${pid}/task/*/status; do sleep 0.5; done`);
    return { killed };
  }

  async installChart(): Promise<void> {
    copyFileSync(await buildRelease("image", this.scratch.dir()), join(this.node.guest.share, "image.tar"));
    await this.shell("/programs/bin/ctr -n k8s.io images import /share/image.tar");
    const values = `drivers={${drivers.proxied}},selinux=true,fastStarts=true,hostNetwork=true`;
    await this.#helm("install", "volready", chart, "--set", values);
    await this.attached();
  }

  /** Replaces the daemon's pod. `meanwhile` runs when the old one has let go of the driver. */
  async upgradeChart(meanwhile: () => Promise<void>): Promise<void> {
    const upgrade = this.#helm(
      "upgrade",
      "volready",
      chart,
      "--reuse-values",
      "--set",
      "podLabels.round=next",
    );
    await Promise.all([upgrade, this.shell(`while [ -L ${socket} ]; do sleep 0.2; done`).then(meanwhile)]);
    await this.attached();
  }

  async uninstallChart(): Promise<void> {
    await this.#helm("uninstall", "volready", "--cascade=foreground");
    await this.shell(`while [ -L ${socket} ]; do sleep 1; done`);
  }

  async restartKubelet(): Promise<void> {
    await this.shell(`pid=$(pgrep -x kubelet); mapfile -d '' command < /proc/$pid/cmdline
      kill $pid; while grep -qs '^State:.[^Z]' /proc/$pid/status; do sleep 1; done
      PATH=/programs/bin:$PATH "\${command[@]}" &> /var/log/kubelet.log &`);
  }

  /** Its claim is mounted at /CLAIM. With no `level`, the runtime picks one. */
  createPod(name: string, claim: string, level?: string, options: Partial<PodOptions> = {}): Promise<Pod> {
    const security = { seLinuxOptions: level ? { level } : undefined, ...options.security };
    return Pod.create(this.node, name, { claims: [claim], ...options, security });
  }

  /** Each mount of the disk in any namespace, as a line of mountinfo. */
  async mountsOf(disk: string): Promise<string[]> {
    const found = await this.shell(`device=$(stat -L -c %Hr:%Lr /dev/disk/${disk})
      cat /proc/[0-9]*/mountinfo 2> /dev/null | grep " $device " | sort -u`);
    return found.split("\n").filter(Boolean);
  }

  /** Deletes the last pods of a disk, and waits until its filesystem is mounted nowhere, seen or unseen. */
  async release(disk: string, ...pods: Pod[]): Promise<void> {
    for (const pod of pods) await pod.delete();
    await this.shell(`name=$(basename $(readlink /dev/disk/${disk}))
      while [ -e /sys/fs/xfs/$name -o -e /sys/fs/ext4/$name ]; do sleep 0.5; done`).catch((error) =>
      this.explain(error),
    );
  }

  /** How often any program read or wrote the label of an entry named dir-N or file-N during `work`. */
  async countLabelCalls<T>(work: () => Promise<T>): Promise<[calls: number, result: T]> {
    const trigger = (sign: string) => `for event in /sys/kernel/tracing/events/labels/*xattr; do
      echo '${sign}hist:keys=common_pid if name == "security.selinux" && (file ~ "file-*" || file ~ "dir-*")' >> $event/trigger
    done`;
    await this.shell(trigger(""));
    const result = await work();
    const hits = await this.shell(`grep -h Hits: /sys/kernel/tracing/events/labels/*/hist; ${trigger("!")}`);
    const [reads, writes] = hits.match(/\d+/g) ?? [];
    return [Number(reads) + Number(writes), result];
  }

  async attached(): Promise<void> {
    await this.shell(`until [ -L ${socket} ]; do sleep 0.5; done`).catch((error) => this.explain(error));
  }

  async #helm(...args: string[]): Promise<void> {
    const flags = ["--kubeconfig", this.node.api.adminKubeconfig, "--wait", `--timeout=${patienceMs}ms`];
    await helm(...args, ...flags).catch((error) => this.explain(error));
  }
}

const socket = `/var/lib/kubelet/plugins/${drivers.proxied}/csi.sock`;

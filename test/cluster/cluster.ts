// The kubelet guest as a cluster that Helm can install on: controllers, a scheduler, a pod network,
// a CSI driver that runs as a DaemonSet, and volready's image on the node.
import { execFile } from "node:child_process";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { nodeName } from "../kubelet/control-plane.ts";
import { eventually, patienceMs } from "../kubelet/eventually.ts";
import { kubernetesPrograms, TestNode } from "../kubelet/node.ts";
import { helm } from "../packages/helm.ts";
import { buildRelease } from "../packages/release.ts";
import type { Scratch } from "../support/scratch.ts";
import { tunnelToKubelet } from "./tunnel.ts";

// No test here reads kubelet's statistics, which would take half of the emulated guest's CPU.
export const quietKubelet =
  "--volume-stats-agg-period=-1s --housekeeping-interval=10m --eviction-hard= --local-storage-capacity-isolation=false";

export class Cluster {
  readonly node: TestNode;

  private constructor(node: TestNode) {
    this.node = node;
  }

  static async start(scratch: Scratch): Promise<Cluster> {
    // First, since even an idle guest would take half a core from the compiler.
    const image = await buildRelease("image", scratch.dir());
    const tunnel = await tunnelToKubelet(scratch);
    const node = await TestNode.boot(scratch, {
      ...tunnel,
      controllers: true,
      kubeletFlags: `${quietKubelet} ${tunnel.kubeletFlags}`,
    });
    const cluster = new Cluster(node);
    await cluster.loadImage(image);
    await cluster.shell(`bash /volready/test/cluster/inside/pod-network.sh
      # Or the pods together would get less of it than each thread of kubelet.
      echo 400 > /sys/fs/cgroup/kubepods/cpu.weight`);
    await cluster.kubectl("create", "-f", join(import.meta.dirname, "driver.yaml"));
    await eventually("kubelet has registered the driver", async () => {
      return (await node.api.storage.readCSINode({ name: nodeName })).spec.drivers.length;
    }).catch((error) => cluster.explain(error));
    return cluster;
  }

  async loadImage(archive: string): Promise<void> {
    copyFileSync(archive, join(this.node.guest.share, "image.tar"));
    await this.shell("/programs/bin/ctr -n k8s.io images import /share/image.tar");
  }

  async shell(script: string): Promise<string> {
    return (await this.node.guest.output(script, { timeoutMs: patienceMs })).trim();
  }

  async kubectl(...args: string[]): Promise<string> {
    const kubectl = join(await kubernetesPrograms(), "bin/kubectl");
    const flags = [
      `--kubeconfig=${this.node.api.adminKubeconfig}`,
      `--cache-dir=${this.node.guest.share}/kube`,
    ];
    return (await promisify(execFile)(kubectl, [...flags, ...args])).stdout.trim();
  }

  /** Returns once the change has rolled out. */
  async helm(...args: string[]): Promise<void> {
    const flags = ["--kubeconfig", this.node.api.adminKubeconfig, "--wait", `--timeout=${patienceMs}ms`];
    await helm(...args, ...flags).catch((error) => this.explain(error));
  }

  /** What a container of volready's pod has written, in all its runs. */
  logOf(container: "daemon" | "guard"): Promise<string> {
    return this.shell(`cat /var/log/pods/*_volready-*/${container}/*.log | cut -d " " -f 4-`);
  }

  async explain(error: Error): Promise<never> {
    const events = await this.kubectl("get", "events,pods", "--all-namespaces");
    const logs = await this.node.guest.run("tail -n 20 /var/log/*.log /var/log/pods/*/*/*.log | cut -c -600");
    throw new Error(`${error.message}\n${events}\n${logs.stdout}`);
  }
}

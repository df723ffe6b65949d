// The life of the chart on a one-node cluster, in order: each test starts where the last one ended.
// The faults and the upgrade take long under emulation, so only `npm run test:stress` has them.
import { join } from "node:path";
import { beforeAll, beforeEach, expect, it, vi } from "vitest";
import { parse } from "yaml";
import manifest from "../../package.json" with { type: "json" };
import { nodeName } from "../kubelet/control-plane.ts";
import { eventually, patienceMs } from "../kubelet/eventually.ts";
import { drivers, guestNeed, hostPrograms } from "../kubelet/node.ts";
import { createClaim, Pod } from "../kubelet/workloads.ts";
import { chart, documentedArguments, render } from "../packages/helm.ts";
import { canPack } from "../packages/release.ts";
import { lastRelease, releasedBuild, releasedPackage, releases } from "../packages/released.ts";
import { startCli } from "../support/cli.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { stress, until } from "../support/run.ts";
import { Cluster } from "./cluster.ts";
import { addSilentNode } from "./nodes.ts";

vi.setConfig({ testTimeout: 3 * patienceMs, hookTimeout: 3 * patienceMs });

const driverDirectory = `/var/lib/kubelet/plugins/${drivers.direct}`;

describeWith([guestNeed, canPack, program(...hostPrograms, "umoci")], "the Helm chart on a cluster", () => {
  const scratch = useScratch();
  let cluster: Cluster;
  let driverBefore: string;
  const driverManifest = () =>
    cluster.kubectl("get", "daemonset/driver", `csidriver/${drivers.direct}`, "-o=jsonpath={.items[*].spec}");
  beforeAll(async () => {
    cluster = await Cluster.start(scratch());
    driverBefore = await driverManifest();
  });

  // Or each later test would wait its full time for what cannot come.
  let broken = false;
  beforeEach(({ onTestFailed }) => {
    if (broken) throw new Error("an earlier step failed");
    onTestFailed(() => {
      broken = true;
    });
  });

  const daemonPid = () => cluster.shell("pgrep -f 'bin/volready [s]erve'");
  const askDaemon = (route: string) =>
    cluster.shell(`cd /var/lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/run
      curl -sSf --unix-socket volready.sock http://localhost${route}`);
  const jobsOf = async (pod: Pod) =>
    JSON.parse(await askDaemon("/v1/jobs")).jobs.filter(({ path }) => path.includes(pod.uid));
  const attached = () =>
    eventually("volready is attached", async () => {
      await askDaemon("/readyz");
      return cluster.shell(`readlink ${driverDirectory}/csi.sock`);
    }).catch((error) => cluster.explain(error));

  async function startWriter(name: string, claim: string, fsGroup = 2000): Promise<Pod> {
    const script = `echo more >> /${claim}/private/file && touch /${claim}/private/${name}`;
    const pod = await Pod.create(cluster.node, name, { claims: [claim], script, security: { fsGroup } });
    expect(await pod.output().catch((error) => cluster.explain(error))).toBe("exit 0");
    return pod;
  }

  async function expectNoMountLeft(pod: Pod): Promise<void> {
    await pod.delete();
    await pod.gone();
    expect(await cluster.shell(`grep -h ${pod.uid} /proc/[0-9]*/mountinfo 2> /dev/null || true`)).toBe("");
  }

  /** Starts a pod on a volume that is closed to it until someone prepares it. */
  async function writerOnNewVolume(name: string): Promise<Pod> {
    await cluster.shell(`mkdir -m 700 /data/${name} /data/${name}/private
      install -m 400 -o 7 -g 7 /dev/null /data/${name}/private/file`);
    await createClaim(cluster.node, name, { driver: "direct" });
    const pod = await startWriter(name, name);
    expect(await cluster.shell(`cd /data/${name}; stat -c '%g %a' . private private/file`)).toBe(
      "2000 2770\n2000 2770\n2000 660",
    );
    return pod;
  }

  async function expectPreparedByVolready(name: string): Promise<Pod> {
    const pod = await writerOnNewVolume(name);
    expect(await jobsOf(pod)).toMatchObject([{ state: "done", changed: 3 }]);
    return pod;
  }

  const helmAsDocumented = (command, ...flags: string[]) =>
    cluster.helm(...documentedArguments(command), ...flags);
  const untilRemoved = () =>
    eventually("volready's pods are gone", async () => {
      return !(await cluster.kubectl("get", "pods", "--all-namespaces", "-o=name")).includes("volready");
    });

  it("is surveyed first, with nothing installed and past a node that never answers", async () => {
    const { core } = cluster.node.api;
    await cluster.shell(`mkdir -p /data/surveyed /data/local/claim; touch /data/local/claim/{1,2,3}`);
    await createClaim(cluster.node, "surveyed", { driver: "direct" });
    const volume = { csi: undefined, hostPath: { path: "/data/local/claim" } };
    await createClaim(cluster.node, "local", { storageClass: "local-path", volume });
    const script = "mkdir -m 700 /surveyed/pgdata";
    const pod = await Pod.create(cluster.node, "database", { claims: ["surveyed", "local"], script });
    expect(await pod.output()).toBe("exit 0");
    const everything = () => cluster.shell("find /data -printf '%p %U %G %m %C@\\n'");
    const before = await everything();
    await addSilentNode(core, "silent");

    const flags = [
      "--kubeconfig",
      cluster.node.api.adminKubeconfig,
      "--timeout=3000",
      "--seconds=60",
      "--json",
    ];
    const { child, output, finished } = startCli(["survey", "--cluster", ...flags]);
    await until(
      "one node has ended",
      () => output.stderr.includes("1 of 2") || child.exitCode !== null,
      patienceMs,
    );
    child.kill("SIGINT");
    const { json } = await finished;
    expect(json.nodes).toEqual([
      { name: nodeName, volumes: 2 },
      { name: "silent", problem: "the survey was stopped before it had finished" },
    ]);
    const ofPod = (claim: string) => ({ node: nodeName, pod: { name: "database", claim }, fsGroup: 2000 });
    expect(json.volumes.toSorted((a, b) => a.inodes - b.inodes)).toMatchObject([
      {
        ...ofPod("surveyed"),
        inodes: 2,
        strategy: "walked",
        risks: [{ kind: "private-directory", path: "pgdata" }],
      },
      { ...ofPod("local"), inodes: 4, strategy: "walked", source: "hostPath", path: "/data/local/claim" },
    ]);
    expect(await cluster.kubectl("get", "pods", "--namespace=kube-system", "-o=name")).toBe("");
    expect(await everything()).toBe(before);
    expect(parse((await render(parse(json.values))).config)).toMatchObject({
      csi: [{ driver: drivers.direct, allowAttributes: ["modes"] }],
      nri: { storageClasses: ["local-path"] },
    });
    expect(json.commands).toEqual([expect.stringMatching(/ pvc\/surveyed volready\/modes=keep-private$/)]);
    await core.deleteNode({ name: "silent" });
    await expectNoMountLeft(pod);
  });

  it("installs with one command, lifts the startup taint, and prepares the volume of the next pod", async () => {
    await cluster.kubectl("taint", "node", nodeName, "volready/not-ready=true:NoSchedule");
    await helmAsDocumented("install", `--set=drivers={${drivers.direct}},startupTaint=true`);
    await eventually(
      "the taint is gone",
      async () => !(await cluster.node.api.core.readNode({ name: nodeName })).spec.taints,
    ).catch((error) => cluster.explain(error));
    await attached();
    const pod = await expectPreparedByVolready("installed");
    await eventually("volready has put an event on the pod", async () => {
      const filter = `--field-selector=involvedObject.uid=${pod.uid}`;
      return /volready/.test(await cluster.kubectl("get", "events", filter, "-o=jsonpath={..source}"));
    });
    // A missing right or capability would show here. Waiting for a slow guest to answer is no fault.
    const complaints = (await cluster.logOf("daemon")).split("\n").filter((line) => !line.includes('"info"'));
    expect(complaints.filter((line) => !/"msg":"not attached"|lease had run out/.test(line))).toEqual([]);
    await expectNoMountLeft(pod);
  });

  if (stress) {
    it("is attached again after the daemon is killed", async () => {
      await cluster.shell(`kill -KILL ${await daemonPid()}`);
      const meanwhile = await writerOnNewVolume("killed");
      await attached();
      await expectNoMountLeft(meanwhile);
      await expectNoMountLeft(await expectPreparedByVolready("revived"));
    });

    it("lets kubelet past a daemon that hangs", async () => {
      const pid = await daemonPid();
      await cluster.shell(
        `kill -STOP ${pid}; until [ -S ${driverDirectory}/csi.sock -a ! -L ${driverDirectory}/csi.sock ]; do sleep 1; done`,
      );
      const pod = await writerOnNewVolume("hung");
      // The liveness probe may have replaced it by now.
      await cluster.node.guest.run(`kill -CONT ${pid}`);
      await attached();
      await expectNoMountLeft(pod);
    });

    it("is attached again after the driver restarts", async () => {
      const sockets = `stat -c %i.%W /var/lib/kubelet/plugins_registry/${drivers.direct}.sock`;
      const before = await cluster.shell(sockets);
      await cluster.kubectl("delete", "pod", "--selector=app=driver");
      await eventually(
        "the new driver has registered",
        async () => (await cluster.shell(sockets)) !== before,
      );
      await attached();
      await expectNoMountLeft(await expectPreparedByVolready("restarted"));
    });

    it("upgrades to fast starts, after which a new group is mapped onto a volume", async () => {
      await helmAsDocumented("upgrade", "--set=fastStarts=true");
      await attached();
      // This driver does not stage, so its volume is mapped only while a pod of another group runs.
      const first = await expectPreparedByVolready("upgraded");
      const pod = await startWriter("regrouped", "upgraded", 3000);
      expect(await cluster.shell(`grep ${pod.uid}.*csi /proc/1/mountinfo`)).toMatch(/^[^\n]*idmapped[^\n]*$/);
      expect(await cluster.shell("find /data/upgraded ! -gid 2000")).toBe("");
      for (const each of [pod, first]) await expectNoMountLeft(each);
    });
  }

  it("uninstalls and leaves the driver as it was, so that kubelet prepares the next volume", async () => {
    await helmAsDocumented("uninstall", "--cascade=foreground");
    await untilRemoved();
    expect(await cluster.shell(`find ${driverDirectory} -mindepth 1 -printf '%P %y\\n'`)).toBe("csi.sock s");
    expect(await driverManifest()).toBe(driverBefore);
    await expectNoMountLeft(await writerOnNewVolume("uninstalled"));
  });

  if (stress) {
    it("upgrades the last release's chart while a pod runs on a mapped volume", async () => {
      const packages = await releasedPackage(lastRelease, "image");
      await cluster.loadImage(join(packages, `volready-${releases[lastRelease]}-amd64.oci.tar`));
      await cluster.shell("rm -rf /var/lib/volready");
      const values = `--set=drivers={${drivers.direct}},fastStarts=true`;
      await cluster.helm(
        "install",
        "volready",
        join(await releasedBuild(lastRelease), chart),
        "-n=kube-system",
        values,
      );
      await attached();
      await expectNoMountLeft(await expectPreparedByVolready("kept"));
      const script = "while echo more >> /kept/private/file; do sleep 1; done";
      const running = await Pod.create(cluster.node, "running", {
        claims: ["kept"],
        script,
        security: { fsGroup: 3000 },
      });
      await running.running();
      expect((await running.mounts()).join()).toContain("idmapped");

      await helmAsDocumented("upgrade");
      await attached();
      expect(await askDaemon("/metrics")).toContain(`version="${manifest.version}"`);
      const second = await startWriter("second", "kept", 3000);
      const size = () => cluster.shell("stat -c %s /data/kept/private/file");
      const sizeBefore = await size();
      await eventually("the first pod has written again", async () => (await size()) !== sizeBefore);
      expect(await cluster.shell("cat /var/log/pods/default_running_*/main/*.log")).toBe("");
      for (const pod of [running, second]) await expectNoMountLeft(pod);
    });
  }
});

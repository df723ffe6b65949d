// The survey of a cluster against the real API server, with no kubelet. helm.test.ts has a real node.
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:https";
import { join } from "node:path";
import { afterEach, beforeAll, describe, expect, it, onTestFinished } from "vitest";
import { parse } from "yaml";
import manifest from "../../package.json" with { type: "json" };
import { describeClusterSurvey } from "../../src/tools/cli/text/survey.ts";
import { checkedReport } from "../../src/tools/survey/cluster/report.ts";
import { helmValuesFor } from "../../src/tools/survey/values.ts";
import { type ControlPlane, startControlPlane } from "../kubelet/control-plane.ts";
import { eventually } from "../kubelet/eventually.ts";
import { kubernetesPrograms } from "../kubelet/node.ts";
import { render } from "../packages/helm.ts";
import { runCli, startCli } from "../support/cli.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { shell, stress, until } from "../support/run.ts";
import { publish } from "../survey/node.ts";
import { addSilentNode } from "./nodes.ts";
import { tunnelToKubelet } from "./tunnel.ts";

const namespace = "kube-system";
// At full size there are more nodes than the survey has connections.
const crowd = stress ? 150 : 15;

describeWith([program("micromamba", "openssl")], "the survey of a cluster", () => {
  const scratch = useScratch();
  let api: ControlPlane;
  let kubeletPort: number;
  const args = (...flags) => ["survey", "--cluster", "--kubeconfig", api.adminKubeconfig, ...flags];
  function start(...flags: string[]) {
    const started = startCli(args(...flags));
    onTestFinished(() => void started.child.kill());
    return started;
  }
  const pods = async () => (await api.core.listPodForAllNamespaces()).items;
  const untilPods = (count: number) =>
    eventually(
      `there are ${count} pods`,
      async () => {
        const all = await pods();
        return all.length === count && all;
      },
      { timeoutMs: 120_000, everyMs: 300 },
    );
  const setStatus = (pod, status) =>
    api.core.replaceNamespacedPodStatus({
      namespace,
      name: pod.metadata.name,
      body: { ...pod, status: { ...pod.status, ...status } },
    });

  beforeAll(async () => {
    const tunnel = await tunnelToKubelet(scratch());
    kubeletPort = tunnel.port;
    api = await startControlPlane(scratch(), await kubernetesPrograms(), tunnel);
    await api.ready;
    for (const name of ["a", "b", "c", "d"])
      await addSilentNode(api.core, name, { labels: { pool: "few", name } });
    await addSilentNode(api.core, "down", { labels: { pool: "down" }, ready: "Unknown" });
    await addSilentNode(api.core, "windows", { labels: { pool: "down", "kubernetes.io/os": "windows" } });
    for (let at = 0; at < crowd; at++) await addSilentNode(api.core, `n${at}`, { labels: { pool: "crowd" } });
  });
  afterEach(async () => expect((await pods()).map(({ metadata }) => metadata.name)).toEqual([]));

  it("names a node that is not ready and one that never answers, among those that the selector chooses", async () => {
    const result = await runCli(
      ["survey", "--selector=pool!=crowd,name notin (b,c,d)", "--timeout=30", "--json"],
      {
        env: { KUBECONFIG: api.adminKubeconfig },
      },
    );
    expect(result.json).toEqual({
      nodes: [
        { name: "a", problem: "its kubelet did not take up the pod in 6 s" },
        { name: "down", problem: "it is not Ready" },
      ],
      volumes: [],
      warnings: [],
    });
    expect(result.stderr).toMatch(/^Surveying 2 nodes\n1 of 2, down: .*\n2 of 2, a: /);
    expect(result.status).toBe(1);
  });

  it("reads a node's report from its pod's log, while another node hangs", async () => {
    const [kubeletDir, keys] = [scratch().dir(), scratch().dir()];
    shell(publish(kubeletDir, "pv"), "touch 1 2 3");
    const { child, output, finished } = start(
      "--selector=name in (a,b)",
      `--kubelet-dir=${kubeletDir}`,
      "--timeout=3000",
      "--json",
    );
    const pod = (await untilPods(2)).find(({ spec }) => spec.nodeName === "a");

    // This stands in for kubelet: it runs the pod's command, and serves the output as its log.
    const log = (await runCli(pod.spec.containers[0].args)).stdout;
    shell(
      keys,
      "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout key -out cert 2>&1",
    );
    const [key, cert] = ["key", "cert"].map((name) => readFileSync(join(keys, name)));
    const kubelet = createServer({ key, cert }, (_, response) => response.end(log));
    await once(kubelet.listen(kubeletPort, "127.0.0.1"), "listening");
    scratch().defer(() => kubelet.close().closeAllConnections());
    await setStatus(pod, { phase: "Succeeded" });

    await until("one node is told of", () => output.stderr.includes("1 of 2"));
    child.kill("SIGINT");
    const { json } = await finished;
    expect(json).toMatchObject({
      nodes: [
        { name: "a", volumes: 1 },
        { name: "b", problem: "the survey was stopped before it had finished" },
      ],
      volumes: [{ node: "a", volume: "pv", inodes: 4 }],
    });
    expect([json.values, json.volumes[0].advice.gains]).toEqual([undefined, false]);
  });

  it("says why each pod failed as soon as it has, while another node hangs", async () => {
    const { child, output, finished } = start("--selector=pool=few", "--timeout=3000");
    const all = await untilPods(4);
    const on = (node: string) => all.find(({ spec }) => spec.nodeName === node);
    const container = { name: "survey", image: "x", imageID: "", ready: false, restartCount: 0 };
    const waiting = { reason: "ErrImagePull", message: "no such \x1b[2Jimage" };
    await setStatus(on("a"), { startTime: new Date() });
    await setStatus(on("b"), { containerStatuses: [{ ...container, state: { waiting } }] });
    await setStatus(on("c"), { phase: "Failed", reason: "OutOfpods", message: "the node is full" });
    await until("two nodes are told of", () => output.stderr.includes("2 of 4"));
    await api.core.deleteNamespacedPod({ namespace, name: on("d").metadata.name, gracePeriodSeconds: 0 });
    await until("a third is told of", () => output.stderr.includes("3 of 4"));
    child.kill("SIGTERM");
    const { status, stdout } = await finished;
    expect(stdout.split("\n")).toEqual([
      "Found 0 volumes on 0 of 4 nodes.",
      "! no result from a: the survey was stopped before it had finished",
      "! no result from b: its pod failed (ErrImagePull): no such \\x1b[2Jimage",
      "! no result from c: its pod failed (OutOfpods): the node is full",
      "! no result from d: its pod was deleted before it had finished",
      "",
    ]);
    expect(status).toBe(143);
  });

  it("gives up on a node that hangs after it has taken up the pod", async () => {
    const { finished } = start("--selector=name=a", "--timeout=15", "--json");
    await setStatus((await untilPods(1))[0], { startTime: new Date() });
    expect((await finished).json.nodes).toEqual([{ name: "a", problem: "it did not finish in 15 s" }]);
  });

  it("starts on all nodes at once, with pods that have no credentials and can write nothing", async () => {
    const { child, finished } = start("--selector=pool=crowd", "--timeout=3000", "--json");
    const [{ spec }] = await untilPods(crowd);
    child.kill("SIGINT");
    expect(spec.automountServiceAccountToken).toBe(false);
    expect(spec.containers[0].volumeMounts).toMatchObject([
      { mountPath: "/var/lib/kubelet", readOnly: true },
    ]);
    const { status, json } = await finished;
    expect([status, json.nodes.length, json.warnings]).toEqual([130, crowd, []]);
  });

  it("leaves no pod after a Ctrl-C that comes while it is creating them", async () => {
    const { child, finished } = start("--selector=pool=crowd", "--timeout=3000");
    await until(
      "there is a pod",
      async () => (await api.core.listPodForAllNamespaces({ limit: 1 })).items.length,
    );
    child.kill("SIGINT");
    expect((await finished).status).toBe(130);
  });

  it("refuses once, with the server's reason, what would fail on every node", async () => {
    const labels = { "pod-security.kubernetes.io/enforce": "baseline" };
    await api.core.createNamespace({ body: { metadata: { name: "strict", labels } } });
    const closed = join(scratch().dir(), "kubeconfig");
    writeFileSync(closed, "{}");
    const refusals = {
      "--namespace=strict": /violates PodSecurity.*--namespace/s,
      "--selector=pool=none": /no Linux node matches "pool=none"/,
      "--selector=(": /answered 400/,
      "--context=other": /has no context "other"/,
      "--timeout=0": /timeout: must be/,
      [`--kubeconfig=${closed}`]: /has no current cluster/,
    };
    for (const [flag, pattern] of Object.entries(refusals)) {
      expect(await runCli(args(flag))).toMatchObject({ status: 2, stderr: expect.stringMatching(pattern) });
    }
  });

  it("advises values that the chart accepts", async () => {
    const digest = `sha256:${"0".repeat(64)}`;
    const values = helmValuesFor(
      [
        {
          source: "csi",
          driver: "disk.test",
          storageClass: "fast",
          pod: { namespace: "no" },
          advice: { gains: true, needsLabelByMount: true, settings: { modes: "keep-private" } },
        },
        { source: "csi", driver: "file.test", advice: { gains: true, settings: {} } },
        { source: "csi", driver: "small.test", advice: { gains: false, settings: {} } },
        {
          source: "hostPath",
          storageClass: "local-path",
          path: "/opt/local-path/pvc-1",
          advice: { gains: true },
        },
      ],
      {
        kubeletDir: "/var/lib/k0s/kubelet",
        image: `registry.test:5000/volready@${digest}`,
        pullSecret: "pull",
      },
    );
    const { config, daemon, pod } = await render(parse(values, { version: "1.1" }));
    const rules = [{ namespaces: ["no"], storageClasses: ["fast"], label: "pod", labelBy: "mount" }];
    expect(parse(config)).toMatchObject({
      kubeletDir: "/var/lib/k0s/kubelet",
      csi: [
        { driver: "disk.test", policy: "pod", allowAttributes: ["modes"], rules },
        { driver: "file.test", policy: "pod" },
      ],
      nri: { storageClasses: ["local-path"] },
      allowedPaths: expect.arrayContaining([expect.stringContaining("/opt/local-path")]),
    });
    expect(daemon.image).toMatch(new RegExp(`^registry.test:5000/volready(:[\\d.]+)?@${digest}$`));
    expect(pod.imagePullSecrets).toEqual([{ name: "pull" }]);
  });
});

describe("what the survey prints of a cluster", () => {
  it("is the slowest volumes and those with a risk", () => {
    const volumes = Array.from({ length: 100 }, (_, at) => ({
      node: "n",
      source: "csi",
      volume: `pv-${at}`,
      inodes: 1,
      kubeletSeconds: 100 - at,
      problem: at === 70 ? "it hangs" : undefined,
    }));
    const text = describeClusterSurvey({ nodes: [{ name: "n", volumes: 100 }], volumes, warnings: [] });
    expect(text.match(/pv-\d+/g)).toEqual([...volumes.slice(0, 20), volumes[70]].map(({ volume }) => volume));
    expect(text).toContain("leaves out 79");
  });

  it("holds no control character that a node has sent, and no report of another version", () => {
    const report = checkedReport({ version: manifest.version, answers: { "/a": { problem: "\x1b[2J" } } });
    expect(report.answers).toEqual({ "/a": { problem: "\\x1b[2J" } });
    expect(() => checkedReport({ version: "9.0.0" })).toThrow("the image is volready 9.0.0");
  });
});

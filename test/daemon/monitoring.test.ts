import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { parse, stringify } from "yaml";
import { startRig } from "../csi/rig.ts";
import { startApiServer } from "../kubernetes/api-server.ts";
import { type Daemon, type Json, metricValue } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { projectRoot, run, until } from "../support/run.ts";
import { daemonIn, finishedLine, heldTree, smallTree } from "./setup.ts";

const alertsFile = join(projectRoot, "monitoring/alerts.yaml");
const alerts: Json[] = parse(readFileSync(alertsFile, "utf8")).groups[0].rules;
const dashboard = JSON.parse(readFileSync(join(projectRoot, "monitoring/dashboard.json"), "utf8"));
const queries: string[] = dashboard.panels.flatMap(({ targets = [] }: Json) =>
  targets.map(({ expr }: Json) => expr),
);

/** No kubelet runs here, so the queries of its metrics are tested on series that are written out. */
const ownQueries = queries.filter((query) => !query.includes("storage_operation_"));

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

describeWith([fuse, program("promtool")], "monitoring", () => {
  const scratch = useScratch();
  let daemon: Daemon;
  let entries: number;

  beforeAll(async () => {
    const sockets = scratch().dir();
    const proxy = {
      listen: `${sockets}/proxy`,
      upstream: `${sockets}/driver`,
      fsGroupPolicy: "File",
      policy: "always",
    };
    daemon = await daemonIn(scratch(), {
      metrics: { listen: "127.0.0.1:0" },
      csi: [proxy],
      // Neither is reached, but the metrics of NRI exist only with both.
      nri: { socket: `${sockets}/nri`, emptyDir: true },
      kubernetes: { kubeconfig: `${sockets}/kubeconfig`, nodeName: "test" },
      quota: { walkIntervalSeconds: 0.1, walkSharePercent: 100 },
    });
    const good = smallTree(scratch());
    entries = good.entries;
    const faulty = await mountFuse(scratch(), { backing: smallTree(scratch()).path });
    await faulty.inject({ ops: ["chown"], error: "EIO", path: "d1/f1" });
    for (const path of [good.path, good.path, faulty.path, "/elsewhere"]) {
      await daemon.call("POST", "/v1/prepare", { path, group: 2000 });
    }
    await daemon.call("POST", "/v1/volumes", { path: good.path, name: "data" });
    await until("the volume is measured", async () =>
      metricValue(await daemon.metrics(), "volready_volume_used_inodes"),
    );
  });

  it("counts what happened", async () => {
    const text = await daemon.metrics();
    for (const outcome of ["done", "skipped", "failed"]) {
      expect([outcome, metricValue(text, "volready_jobs_total", { outcome })]).toEqual([outcome, 1]);
    }
    expect(metricValue(text, "volready_skips_total", { part: "ownership", reason: "root-matches" })).toBe(1);
    expect(metricValue(text, "volready_entry_failures_total", { code: "EIO" })).toBe(1);
    expect(metricValue(text, "volready_api_refusals_total", { code: "forbidden-path" })).toBe(1);
    expect(metricValue(text, "volready_job_duration_seconds_count")).toBe(3);
    const { jobs } = (await daemon.call("GET", "/v1/jobs")).body;
    expect(metricValue(text, "volready_entries_changed_total")).toBe(entries + jobs[2].changed);
    expect(await finishedLine(daemon, jobs[2].id)).toMatchObject({
      level: "warn",
      failures: [{ code: "EIO" }],
    });
  });

  it("serves only metrics and health on TCP", async () => {
    const statusOf = async (route: string, method = "GET") =>
      (await fetch(`http://${daemon.metricsAddress}${route}`, { method })).status;
    expect([await statusOf("/metrics"), await statusOf("/healthz")]).toEqual([200, 200]);
    for (const route of ["/v1/jobs", "/v1/events", "/openapi.json"]) expect(await statusOf(route)).toBe(404);
    expect(await statusOf("/v1/prepare", "POST")).toBe(404);
  });

  it("passes promtool's checks of the metrics and its tests of the alerts", async () => {
    const lint = spawnSync("promtool", ["check", "metrics"], {
      input: await daemon.metrics(),
      encoding: "utf8",
    });
    expect([lint.status, lint.stderr]).toEqual([0, ""]);
    const tests = join(projectRoot, "monitoring/alerts.test.yaml");
    expect(run("promtool", "test", "rules", tests)).toContain("SUCCESS");
    for (const { alert } of alerts) expect(readFileSync(tests, "utf8")).toContain(alert);
  });

  it("shows the gain as kubelet measured it, with the attempts that kubelet repeated", () => {
    const ofKubelet = (part, plugin, operation, status, values) => ({
      series: `storage_operation_duration_seconds_${part}{volume_plugin="kubernetes.io/${plugin}", operation_name="volume_${operation}", status="${status}"}`,
      values,
    });
    // Each driver mounts once a minute. For an hour that takes 100 s, of which kubelet walks for 96 s. Then volready
    // serves `fast`, whose mounts take an attempt of 30 s that is repeated, and 2 s more.
    const input_series = [
      { series: 'volready_csi_serving{driver="fast"}', values: "_x61 1x60" },
      ofKubelet("count", "csi:fast", "mount", "success", "0+1x120"),
      ofKubelet("sum", "csi:fast", "mount", "success", "0+100x60 6002+2x59"),
      ofKubelet("count", "csi:fast", "mount", "fail-unknown", "0x60 1+1x59"),
      ofKubelet("sum", "csi:fast", "mount", "fail-unknown", "0x60 30+30x59"),
      ofKubelet("sum", "csi:fast", "apply_access_control", "success", "0+96x60 5760x59"),
      ofKubelet("count", "csi:other", "mount", "success", "0+1x120"),
      ofKubelet("sum", "csi:other", "mount", "success", "0+100x120"),
      ofKubelet("sum", "csi:other", "apply_access_control", "success", "0+96x120"),
      ofKubelet("sum", "secret", "apply_access_control", "success", "0+1x120"),
    ];
    const wanted = [
      { fast: 100, other: 100 },
      { fast: 32 },
      { fast: 96, other: 96 },
      { fast: 0 },
      { fast: 32, other: 100 },
      { fast: 0, other: 96 * 60 },
    ];
    const promql_expr_test = queries
      .filter((query) => !ownQueries.includes(query))
      .map((query, at) => ({
        expr: `round(${query.replaceAll("$__range", "110m").replaceAll("$__rate_interval", "5m")})`,
        eval_time: "120m",
        exp_samples: Object.entries(wanted[at]).map(([driver, value]) => ({
          labels: `{driver="${driver}"}`,
          value,
        })),
      }));
    expect(promql_expr_test).toHaveLength(wanted.length);
    const file = join(scratch().dir(), "gain.yaml");
    writeFileSync(file, stringify({ tests: [{ interval: "1m", input_series, promql_expr_test }] }));
    expect(run("promtool", "test", "rules", file)).toContain("SUCCESS");
  });

  it("leads from the gain to the slowest claims in one click", () => {
    const { links } = dashboard.panels.find(({ title }) => title.startsWith("The gain"));
    const id = Number(/viewPanel=(\d+)/.exec(links[0].url)[1]);
    expect(dashboard.panels.filter((panel) => panel.id === id)).toMatchObject([{ title: "Slowest claims" }]);
  });

  it("uses only metrics that exist, and documents each metric and alert", async () => {
    const declared = [...(await daemon.metrics()).matchAll(/^# TYPE (\w+)/gm)].map(([, name]) => name);
    const used = [...alerts.map(({ expr }) => expr), ...queries].join().match(/volready_\w+/g) ?? [];
    expect(declared).toEqual(expect.arrayContaining(used.map((name) => name.replace(/_bucket$/, ""))));
    expect(declared.filter((name) => !name.startsWith("volready_"))).toEqual([]);
    const docs = readFileSync(join(projectRoot, "docs/metrics.md"), "utf8");
    const names = [
      ...declared.map((name) => name.replace("volready_", "")),
      ...alerts.map(({ alert }) => alert),
    ];
    expect(names.filter((name) => !docs.includes(`\`${name}\``))).toEqual([]);
  });
});

describeWith([fuse, program("prometheus", "openssl")], "the dashboard, on a fleet", () => {
  const scratch = useScratch();
  const limits = { bytes: 1 << 20, inodes: 50 };
  let address: string;
  let small: ReturnType<typeof smallTree>;
  let held: Awaited<ReturnType<typeof heldTree>>;
  let waiting: Awaited<ReturnType<typeof startPod>>;

  async function startNode(config = {}) {
    const api = await startApiServer(scratch());
    const rig = await startRig(
      scratch(),
      { policy: "pod", track: true },
      {
        kubernetes: { kubeconfig: api.kubeconfig(), nodeName: "node-one" },
        metrics: { listen: "127.0.0.1:0" },
        quota: { walkIntervalSeconds: 1, walkSharePercent: 100 },
        ...config,
      },
    );
    return { api, rig };
  }

  async function startPod({ api, rig }: Json, namespace: string, claimName: string, path: string) {
    api.addClaim(claimName, { volumeName: "pv" }, {}, namespace);
    const volumes = [{ name: "data", persistentVolumeClaim: { claimName } }];
    const { uid, name } = api.addPod({ volumes }, namespace);
    const volume = rig.volume(path, { podUid: uid });
    // As kubelet does, it calls again while the answer is that the walk goes on.
    const publish = (): Promise<Json> =>
      volume.publish().then((reply) => (reply.code === "ABORTED" ? publish() : reply));
    return { name, published: publish() };
  }

  /** Each target gets the labels that the chart's PodMonitor gives it. */
  async function startPrometheus(targets: Record<string, string>): Promise<string> {
    const [home, address] = [scratch().dir(), `127.0.0.1:${await freePort()}`];
    // Only a filesystem with project quotas can give a volume a limit, so these rules stand in for one.
    const rules = Object.entries(limits).map(([resource, limit]) => ({
      record: `volready_volume_limit_${resource}`,
      expr: `volready_volume_used_${resource}{persistentvolumeclaim="orders"} * 0 + ${limit}`,
    }));
    const static_configs = Object.entries(targets).map(([instance, target]) => ({
      targets: [target],
      labels: { instance, namespace: "kube-system", pod: `volready-${instance}` },
    }));
    const config = {
      global: { scrape_interval: "2s", evaluation_interval: "2s" },
      rule_files: [alertsFile, "limits.yaml"],
      scrape_configs: [{ job_name: "volready", honor_labels: true, static_configs }],
    };
    writeFileSync(join(home, "limits.yaml"), stringify({ groups: [{ name: "limits", rules }] }));
    writeFileSync(join(home, "config.yaml"), stringify(config));
    const flags = [
      `--config.file=${home}/config.yaml`,
      `--storage.tsdb.path=${home}/data`,
      `--web.listen-address=${address}`,
    ];
    const prometheus = spawn("prometheus", flags, { stdio: "ignore" });
    const exited = once(prometheus, "exit");
    scratch().defer(() => prometheus.kill() && exited);
    await until("Prometheus is ready", () =>
      fetch(`http://${address}/-/ready`).then(
        ({ ok }) => ok,
        () => false,
      ),
    );
    return address;
  }

  /** Fills in the variables as Grafana does. One that is not `chosen` is at All. */
  async function ask(route: string, key: string, text: string, chosen = {}): Promise<Json> {
    const values = {
      instance: ".*",
      namespace: ".*",
      claim: ".*",
      __rate_interval: "5m",
      __range: "6h",
      ...chosen,
    };
    const query = new URLSearchParams({ [key]: text.replace(/\$(\w+)/g, (_, name) => values[name]) });
    const answer = await (await fetch(`http://${address}/api/v1/${route}?${query}`)).json();
    expect(answer, text).toMatchObject({ status: "success" });
    return answer.data;
  }

  const rowsOf = async (expression: string, chosen = {}): Promise<Json[]> =>
    (await ask("query", "query", expression, chosen)).result.map(({ metric, value }) => ({
      ...metric,
      value: Number(value[1]),
    }));
  const panel = (name: string, chosen = {}) =>
    rowsOf(dashboard.panels.find(({ title }) => title === name).targets[0].expr, chosen);
  const column = async (name: string, label: string, chosen = {}) =>
    (await panel(name, chosen)).map((row) => row[label]).sort();
  const patience = { timeout: 120_000, interval: 500 };

  beforeAll(async () => {
    // No runtime listens on this node's NRI socket.
    const nri = { socket: join(scratch().dir(), "nri.sock"), emptyDir: true };
    const [a, b, aside] = await Promise.all([startNode(), startNode({ nri }), startNode()]);
    aside.api.fault = () => 403;
    aside.api.dropWatches();

    [small, held] = [smallTree(scratch()), await heldTree(scratch())];
    const faulty = await mountFuse(scratch(), { backing: smallTree(scratch()).path });
    await faulty.inject({ ops: ["chown"], error: "EIO", path: "d1/f1" });
    await (await startPod(a, "shop", "orders", small.path)).published;
    await (await startPod(b, "shop", "images", faulty.path)).published;
    waiting = await startPod(b, "ci", "cache", held.path);
    const [{ path }] = await a.rig.jobs();
    for (const each of [path, "/elsewhere"])
      await a.rig.daemon.call("POST", "/v1/prepare", { path: each, group: 2000 });

    const addresses = Object.entries({ a, b, aside }).map(([name, { rig }]) => [
      name,
      rig.daemon.metricsAddress,
    ]);
    // This one accepts no scrape.
    const dead = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
    await once(dead, "listening");
    scratch().defer(() => dead.close());
    address = await startPrometheus({
      ...Object.fromEntries(addresses),
      dead: `127.0.0.1:${dead.address().port}`,
    });
  });

  it("names the nodes that stand aside, and why", async () => {
    const problems = async (chosen = {}) =>
      (await panel("Nodes that stand aside", chosen)).map((row) => `${row.instance} ${row.problem}`).sort();
    await expect
      .poll(problems, patience)
      .toEqual(["aside stands aside", "b is not connected to the runtime", "dead does not answer"]);
    expect(await problems({ instance: "a" })).toEqual([]);
    expect([await column("Nodes", "value"), await column("Nodes not serving", "value")]).toEqual([[4], [3]]);
    expect(await column("Nodes not serving", "value", { instance: "a" })).toEqual([0]);
  });

  it("has an answer to every query", async () => {
    const unanswered = async () => {
      const counts = await Promise.all(ownQueries.map(async (query) => (await rowsOf(query)).length));
      return ownQueries.filter((_, at) => counts[at] === 0);
    };
    await expect.poll(unanswered, patience).toEqual([]);
  });

  it("shows the fullest and the largest claims, and narrows to a node, a namespace or a claim", async () => {
    const orders = { instance: "a", namespace: "shop", persistentvolumeclaim: "orders" };
    const bytes = Number.parseInt(run("du", "-sB1", small.path), 10);
    expect(await panel("Largest claims", { claim: "orders" })).toMatchObject([{ ...orders, value: bytes }]);
    expect(await panel("Fullest claims")).toMatchObject([
      { ...orders, resource: "inodes", value: small.entries / limits.inodes },
      { ...orders, resource: "bytes", value: bytes / limits.bytes },
    ]);
    const claims = (chosen) => column("Claims with the most inodes", "persistentvolumeclaim", chosen);
    await expect.poll(() => claims({ namespace: "shop" }), patience).toEqual(["images", "orders"]);
    expect(await claims({ instance: "a" })).toEqual(["orders"]);
    expect(await claims({ namespace: "other" })).toEqual([]);
  });

  it("offers each node, namespace and claim as a choice", async () => {
    const choices = (variable: string, chosen = {}) => {
      const { query } = dashboard.templating.list.find(({ name }) => name === variable);
      const [, series, label] = /^label_values\((.*), (\w+)\)$/.exec(query);
      return ask(`label/${label}/values`, "match[]", series, chosen);
    };
    expect(await choices("instance")).toEqual(["a", "aside", "b", "dead"]);
    expect(await choices("namespace")).toEqual(["ci", "shop"]);
    expect(await choices("claim", { instance: "b", namespace: "shop" })).toEqual(["images"]);
  });

  it("names a pod while it waits, and among the slowest starts afterwards", async () => {
    const pod = { instance: "b", namespace: "ci", pod: waiting.name, persistentvolumeclaim: "cache" };
    const rows = await panel("Pods that are waiting");
    expect(rows).toMatchObject([pod]);
    expect(rows[0].value).toBeGreaterThan(0);
    expect(await column("Pods waiting", "value")).toEqual([1]);
    expect(await panel("Pods that are waiting", { namespace: "shop" })).toEqual([]);

    await held.clear();
    expect((await waiting.published).code).toBe("OK");
    await expect.poll(() => panel("Pods that are waiting"), patience).toEqual([]);
    expect(await column("Longest wait", "value")).toEqual([0]);
    const starts = await panel("Slowest starts");
    expect(starts).toMatchObject([pod]);
    expect(await panel("Slowest claims")).toEqual([
      { namespace: "ci", persistentvolumeclaim: "cache", value: starts[0].value },
    ]);
    expect(starts[0].value).toBeGreaterThanOrEqual(rows[0].value);
  });
});

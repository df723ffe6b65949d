import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { parse, stringify } from "yaml";
import { type Daemon, type Json, metricValue } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { projectRoot, run, until } from "../support/run.ts";
import { daemonIn, finishedLine, smallTree } from "./setup.ts";

const alertsFile = join(projectRoot, "monitoring/alerts.yaml");
const alerts: Json[] = parse(readFileSync(alertsFile, "utf8")).groups[0].rules;
const dashboard = JSON.parse(readFileSync(join(projectRoot, "monitoring/dashboard.json"), "utf8"));
const queries: string[] = dashboard.panels.flatMap(({ targets }: Json) =>
  targets.map(({ expr }: Json) => expr),
);

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

describeWith([fuse, program("prometheus", "promtool")], "monitoring", () => {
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

  it("uses only metrics that exist, and documents each metric and alert", async () => {
    const declared = [...(await daemon.metrics()).matchAll(/^# TYPE (\w+)/gm)].map(([, name]) => name);
    const used = [...alerts.map(({ expr }) => expr), ...queries].join().match(/volready_\w+/g) ?? [];
    expect(declared).toEqual(expect.arrayContaining(used.map((name) => name.replace(/_bucket$/, ""))));
    expect(declared.filter((name) => !name.startsWith("volready_"))).toEqual([]);
    const docs = readFileSync(join(projectRoot, "docs/metrics.md"), "utf8");
    const names = [...declared, ...alerts.map(({ alert }) => alert)];
    expect(names.filter((name) => !docs.includes(`\`${name}\``))).toEqual([]);
  });

  it("answers every dashboard query from a real scrape", async () => {
    const [home, address] = [scratch().dir(), `127.0.0.1:${await freePort()}`];
    const config = {
      global: { scrape_interval: "1s", evaluation_interval: "1s" },
      rule_files: [alertsFile],
      scrape_configs: [{ job_name: "volready", static_configs: [{ targets: [daemon.metricsAddress] }] }],
    };
    writeFileSync(join(home, "config.yaml"), stringify(config));
    const flags = [
      `--config.file=${home}/config.yaml`,
      `--storage.tsdb.path=${home}/data`,
      `--web.listen-address=${address}`,
    ];
    const prometheus = spawn("prometheus", flags, { stdio: "ignore" });
    const exited = once(prometheus, "exit");
    scratch().defer(() => prometheus.kill() && exited);
    const ask = async (expression: string): Promise<Json> => {
      const query = expression.replaceAll("$instance", ".*").replaceAll("$__rate_interval", "1m");
      return (await fetch(`http://${address}/api/v1/query?${new URLSearchParams({ query })}`)).json();
    };
    await until("it has scraped twice", async () => {
      const answer = await ask("rate(volready_jobs_total[1m])").catch(() => undefined);
      return answer?.data?.result.length;
    });

    for (const query of queries) {
      const { status, data } = await ask(query);
      // Only a filesystem with project quotas can give a volume a limit.
      const hasSeries = data?.result.length > 0 || query.includes("volready_volume_limit_bytes");
      expect({ query, status, hasSeries }).toEqual({ query, status: "success", hasSeries: true });
    }
    expect((await ask("volready_volume_used_inodes")).data.result[0].value[1]).toBe(`${entries}`);
  });
});

import { release } from "node:os";
import { version } from "../../package.ts";
import type { ConfigFlags } from "../../platform/config/load.ts";
import { defaultSocket } from "../../platform/schema/http.ts";
import { wrap } from "../../platform/util/wrap.ts";
import { examineConfig, examineDaemon, examineStateDir } from "./daemon.ts";
import type { Finding } from "./finding.ts";
import { examineIdmap } from "./idmap.ts";
import { examineLabels } from "./labels.ts";
import { examineNode } from "./node.ts";
import { examineNri } from "./nri.ts";
import { examineVolume } from "./volume.ts";

/** What to attach to a bug report. It holds no file's content and no credential. */
interface Report {
  /** False if any check has the status `fail`. */
  ok: boolean;
  version: string;
  node: string;
  kernel: string;
  arch: string;
  checks: Finding[];
}

export async function examine(path: string | undefined, flags: ConfigFlags): Promise<Report> {
  const { finding, config } = await examineConfig(flags);
  const { socket = defaultSocket, stateDir } = config ?? flags;
  const checks = [...examineNode(), finding];
  if (stateDir) checks.push(examineStateDir(stateDir));
  checks.push(await examineDaemon(socket));
  if (config) checks.push(...(await examineIdmap(config)));
  if (config?.csi?.length) {
    // gRPC costs megabytes, so a node with no proxy does not load it.
    const [{ examineProxies }, { examineCluster }] = await Promise.all([
      import("./proxies.ts"),
      import("./cluster.ts"),
    ]);
    checks.push(...(await Promise.all([examineProxies(config), examineCluster(config)])).flat());
  }
  if (config?.nri) {
    const { examineClasses } = await import("./classes.ts");
    checks.push(await examineNri(config.nri), ...(await examineClasses(config, config.nri)));
  }
  if (path !== undefined) checks.push(...(await examineVolume(path, config)));
  checks.push(...(await examineLabels(path, config?.kubeletDir)));
  const ok = checks.every(({ status }) => status !== "fail");
  return { ok, version, node: process.versions.node, kernel: release(), arch: process.arch, checks };
}

export function renderReport({ version, node, arch, checks }: Report, columns?: number): string {
  const width = Math.max(...checks.map(({ name }) => name.length));
  const indent = " ".repeat(width + 8);
  // Into a pipe each finding stays on one line, for grep.
  const fit = (text: string): string => (columns ? wrap(text, columns, indent) : text);
  const lines = checks.flatMap(({ name, status, detail, remedy }) => [
    `${status.padEnd(4)}  ${name.padEnd(width)}  ${fit(detail)}`,
    ...(remedy ? [indent + fit(`remedy: ${remedy}`)] : []),
  ]);
  return [`volready ${version} on Node ${node}, ${arch}`, ...lines].join("\n");
}

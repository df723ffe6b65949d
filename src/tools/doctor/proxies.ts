// Calls through each proxy as kubelet would, and adds what the daemon says about itself.
import { accessSync, constants } from "node:fs";
import { get } from "node:http";
import { text } from "node:stream/consumers";
import { DriverSocket } from "../../adapters/attach/driver-socket.ts";
import { status } from "../../adapters/csi/grpc.ts";
import { nodeCapabilities, nodeMethods, readCapabilities } from "../../adapters/csi/messages.ts";
import { PluginRegistry } from "../../adapters/csi/proxies/registry.ts";
import { askEmpty } from "../../adapters/csi/upstream.ts";
import { allowPaths } from "../../core/services/allowed-paths.ts";
import { callDaemon } from "../../platform/client/http.ts";
import { type ProxyEntry, proxyName } from "../../platform/config/csi.ts";
import type { Config } from "../../platform/config/schema.ts";
import type { Readiness } from "../../platform/schema/daemon.ts";
import { errnoOf, explanationOf } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { didYouMean } from "../../platform/util/nearest.ts";
import { type Finding, fail, fine, note, patienceSeconds, warn } from "./finding.ts";

const remedies: Record<string, string> = {
  "lost-listener": "the daemon listens again as soon as it can; its log says what is in the way",
  "silent-driver": "see that the driver's pod runs on this node",
  "unreadable-pods": "check the kubernetes section, and the daemon's way to the API server",
  "not-attached": "mend that; until then kubelet walks for itself",
  "mounts-out-of-sight": "mend that; until then kubelet walks for itself",
  "refused-publish": "mend that; after 30 s the daemon stands aside",
  "standing-aside": "mend that; the daemon then serves again by itself",
  starting: "try again",
  stopping: "try again",
};

export async function examineProxies(config: Config): Promise<Finding[]> {
  const { csi = [], kubeletDir, socket } = config;
  const registry = new PluginRegistry(kubeletDir, patienceSeconds * 1000);
  const scanned = csi.some(({ driver }) => driver) ? registry.scan() : Promise.resolve();
  const calls = csi.map((entry) =>
    entry.listen
      ? callThrough(entry, entry.listen)
      : scanned.then(
          () => examineNamed(entry, registry),
          (error) => warn("proxy", `cannot look for drivers: ${explanationOf(error)}`, "run as root"),
        ),
  );
  return (
    await Promise.all([...calls, examineReadiness(socket), examineSidecars(config), examineTargets(config)])
  ).flat();
}

/** No error in the config, since kubelet may spell its directory another way. */
function examineTargets({ kubeletDir, allowedPaths }: Config): Finding[] {
  try {
    allowPaths(allowedPaths).admit(`${kubeletDir}/pods/UID/volumes/kubernetes.io~csi/pvc-ID/mount`);
    return [];
  } catch {
    const detail = `allowedPaths leaves out volumes in ${quote(kubeletDir)}, so their pods would not start`;
    return [
      warn("allowed-paths", detail, `check kubeletDir, or add ${quote(`${kubeletDir}/pods/*/volumes/*/*`)}`),
    ];
  }
}

async function examineNamed(entry: ProxyEntry, registry: PluginRegistry): Promise<Finding> {
  const { driver = "" } = entry;
  const endpoint = registry.endpointOf(driver);
  if (endpoint) return callThrough(entry, endpoint);
  const hint = escapeName(didYouMean(driver, registry.drivers));
  const detail = `no driver ${quote(driver)} is registered in ${quote(registry.directory)}${hint}`;
  return (hint ? warn : note)(
    "proxy",
    detail,
    "if it should run on this node, check its name and kubeletDir",
  );
}

async function callThrough({ driver, upstream, passthrough }: ProxyEntry, socket: string): Promise<Finding> {
  const place = driver ? `driver ${quote(driver)} at ${quote(socket)}` : quote(socket);
  if (isForbidden(socket)) return warn("proxy", `no permission to call ${place}`, "run as root");
  const answer = await askEmpty(socket, nodeMethods.capabilities, patienceSeconds * 1000);
  const capabilities = answer.response && readCapabilities(answer.response);
  if (!capabilities) {
    // The driver's own text may hold secrets.
    const outcome = answer.response ? "gets a malformed answer" : `ends with ${status[answer.status.code]}`;
    const remedy = `see that the daemon runs, and the driver${upstream ? ` at ${quote(upstream)}` : ""}`;
    return fail("proxy", `a call to ${place} ${outcome}, so its volumes cannot be mounted`, remedy);
  }
  if (driver && !new DriverSocket(socket).isAttached) {
    const remedy = "start the daemon, or run `volready reload`";
    return warn("proxy", `${place} answers, but volready is not attached to it`, remedy);
  }
  if (passthrough) {
    return note(
      "proxy",
      `${place} answers, and only forwards`,
      "remove passthrough to have volumes prepared",
    );
  }
  return capabilities.includes(nodeCapabilities.mountGroup)
    ? fine("proxy", `${place} answers, and offers VOLUME_MOUNT_GROUP`)
    : warn(
        "proxy",
        `${place} does not offer VOLUME_MOUNT_GROUP, so kubelet walks`,
        "see the findings on readiness, and the daemon's log",
      );
}

/** Longhorn's cluster-wide sidecars dial a node's socket once, and exit when that connection is lost. */
async function examineSidecars({ csi = [], socket: socketPath }: Config): Promise<Finding[]> {
  if (csi.length === 0) return [];
  const signal = AbortSignal.timeout(patienceSeconds * 1000);
  const metrics = await new Promise<string>((resolve, reject) => {
    get({ socketPath, path: "/metrics", agent: false, signal }, (answer) => resolve(text(answer))).on(
      "error",
      reject,
    );
  }).catch(() => "");
  return csi.flatMap((entry) => {
    const name = proxyName(entry);
    const series = `volready_csi_lasting_connections{driver=${JSON.stringify(name)}} `;
    const count = Number(
      metrics
        .split("\n")
        .find((line) => line.startsWith(series))
        ?.slice(series.length) ?? 0,
    );
    if (count === 0 && entry.driver !== "driver.longhorn.io") return [];
    const detail =
      `sidecars of ${quote(name)} ${count > 0 ? "keep" : "may keep"} a connection open through the proxy, ` +
      "so they restart whenever the daemon does, and wait while it hangs";
    return warn(
      "sidecars",
      detail,
      "expect that at each upgrade, or run those sidecars on nodes without volready",
    );
  });
}

function isForbidden(socket: string): boolean {
  try {
    accessSync(socket, constants.W_OK);
    return false;
  } catch (error) {
    return errnoOf(error) === "EACCES";
  }
}

/** A daemon that does not answer has a finding of its own. */
async function examineReadiness(socket: string): Promise<Finding[]> {
  const said = await callDaemon<Partial<Readiness>>(socket, "GET", "/readyz", {
    patienceSeconds,
    answers: [503],
  }).catch(() => undefined);
  return (said?.causes ?? []).map(({ cause, socket: at, message }) => {
    const finding = ["lost-listener", "silent-driver", "unreadable-pods"].includes(cause) ? fail : warn;
    const detail = `${escapeName(cause)}${at ? ` at ${quote(at)}` : ""}: ${escapeName(message)}`;
    return finding("readiness", detail, remedies[cause] ?? "see the daemon's log");
  });
}

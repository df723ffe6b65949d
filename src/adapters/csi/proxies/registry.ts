// Finds drivers as kubelet does: each socket in plugins_registry says which plugin it stands for.
import { type FSWatcher, readdirSync } from "node:fs";
import { basename, join } from "node:path";
import protobuf from "protobufjs";
import { errnoOf } from "../../../platform/util/errors.ts";
import { entryAt } from "../../attach/driver-socket.ts";
import { askEmpty } from "../upstream.ts";
import { onNewNames } from "./new-names.ts";

const pluginInfo = protobuf
  .parse('syntax = "proto3"; message PluginInfo { string type = 1; string name = 2; string endpoint = 3; }')
  .root.lookupType("PluginInfo");

const askAgainMs = 2000;

interface Registration {
  /** Tells a new socket from the one that had its name. */
  identity: string;
  createdNs: bigint;
  askAt: number;
  info?: { type?: string; name?: string; endpoint?: string };
}

export class PluginRegistry {
  readonly directory: string;
  readonly #patienceMs: number;
  #sockets = new Map<string, Registration>();
  #watcher: FSWatcher | undefined;
  /** Called as soon as a plugin has said its name. */
  onRegistered = async (_name: string): Promise<void> => {};

  constructor(kubeletDir: string, patienceMs = 2000) {
    this.#patienceMs = patienceMs;
    this.directory = join(kubeletDir, "plugins_registry");
  }

  /** Each socket is asked until it has answered once. A silent one delays no other. */
  async scan(): Promise<void> {
    const before = this.#sockets;
    this.#sockets = new Map();
    for (const path of this.#list()) {
      const entry = entryAt(path);
      if (!entry?.isSocket()) continue;
      const identity = `${entry.ino} ${entry.mtimeNs}`;
      const known = before.get(path);
      this.#sockets.set(
        path,
        known?.identity === identity ? known : { identity, createdNs: entry.mtimeNs, askAt: 0 },
      );
    }
    const due = [...this.#sockets].filter(([, { askAt }]) => askAt <= performance.now());
    await Promise.all(
      due.map(async ([path, registration]) => {
        await ask(path, registration, this.#patienceMs);
        if (registration.info?.name) await this.onRegistered(registration.info.name);
      }),
    );
  }

  /** Calls `scan` as soon as a registrar makes its socket. kubelet may make the directory late, so call it often. */
  follow(scan: () => void): void {
    this.#watcher ??= onNewNames(this.directory, (name) => {
      // It may have been asked before it listened.
      const known = this.#sockets.get(join(this.directory, name ?? ""));
      if (known && known.askAt < Number.POSITIVE_INFINITY) known.askAt = 0;
      scan();
    })?.unref();
  }

  /** The path that kubelet dials for `driver`. While a driver is upgraded, the newest registration counts. */
  endpointOf(driver: string): string | undefined {
    const [newest] = [...this.#sockets]
      .filter(([, { info }]) => info?.type === "CSIPlugin" && info.name === driver)
      .sort(([, one], [, other]) => Number(other.createdNs - one.createdNs));
    return newest && (newest[1].info?.endpoint || newest[0]);
  }

  /** Whether some socket has been asked, and its answer is still to come. */
  get isAsking(): boolean {
    return [...this.#sockets.values()].some(({ info, askAt }) => !info && askAt === Number.POSITIVE_INFINITY);
  }

  get drivers(): string[] {
    return [...this.#sockets.values()].flatMap(({ info }) => (info?.type === "CSIPlugin" && info.name) || []);
  }

  #list(): string[] {
    try {
      return readdirSync(this.directory, { recursive: true, encoding: "utf8" })
        .filter((name) => !basename(name).startsWith("."))
        .map((name) => join(this.directory, name));
    } catch (error) {
      if (errnoOf(error) === "ENOENT") return [];
      throw error;
    }
  }
}

async function ask(path: string, registration: Registration, patienceMs: number): Promise<void> {
  registration.askAt = Number.POSITIVE_INFINITY;
  const { response } = await askEmpty(path, "/pluginregistration.Registration/GetInfo", patienceMs);
  try {
    registration.info = response && pluginInfo.toObject(pluginInfo.decode(response));
  } catch {
    // Some other plugin's fault, which kubelet reports.
  }
  if (!registration.info) registration.askAt = performance.now() + askAgainMs;
}

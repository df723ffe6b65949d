// The daemon's hold on one endpoint. attach/driver-socket.ts explains the method.
import { type FSWatcher, watch } from "node:fs";
import { basename, dirname } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { SocketFile } from "../../../platform/host/socket.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { type DriverSocket, entryAt } from "../../attach/driver-socket.ts";
import type { AttachRecord } from "../../attach/records.ts";
import type { CsiProxy } from "../proxy.ts";
import { AnyMethodServer } from "../server.ts";
import { silenceAt } from "./front.ts";

/** For a call whose dial reached the proxy just before the socket was handed back. */
const lingerMs = 500;
/** A restarting driver deletes the endpoint, and would fail to bind if the symlink came back at once. */
const vacancyMs = 3000;
/** A daemon that dies sooner than this after its start must not prolong the lease that its predecessor left. */
const probationMs = 3000;

export class Attachment {
  readonly socket: DriverSocket;
  readonly #record: AttachRecord;
  readonly #proxy: CsiProxy;
  readonly #file: SocketFile;
  readonly #server: AnyMethodServer;
  readonly #onChange: () => void;
  #watcher: FSWatcher | undefined;
  readonly #renewsFrom: number;
  #seenAt = performance.now();

  /** `onChange` is called as soon as something replaces the endpoint. */
  constructor(record: AttachRecord, proxy: CsiProxy, onChange: () => void) {
    this.socket = record.socket;
    this.#record = record;
    this.#proxy = proxy;
    this.#onChange = onChange;
    this.#file = new SocketFile(this.socket.proxy, record.lock);
    this.#server = new AnyMethodServer(proxy.handlerAt(this.socket));
    this.#renewsFrom = this.socket.isAttached ? performance.now() + probationMs : 0;
    if (this.socket.isAttached) proxy.noteOffer();
  }

  get isListening(): boolean {
    return this.#file.isInPlace;
  }

  get isServing(): boolean {
    return this.isListening && this.socket.isAttached;
  }

  get lastingConnections(): number {
    return this.#server.lastingConnections;
  }

  /** Renews the lease. */
  beat(): void {
    if (this.isListening && performance.now() >= this.#renewsFrom) this.socket.renew();
  }

  /** Resolves with whether it had to take the endpoint over. Throws with the reason why it cannot. */
  async attach(): Promise<boolean> {
    const { socket } = this;
    const found = entryAt(socket.endpoint);
    if (found) this.#seenAt = performance.now();
    const driver = !found || socket.isAttached ? entryAt(socket.driver) : found;
    if (!driver) throw new Refusal("not-found", "the driver has no socket there");
    if (!driver.isSocket()) throw new Refusal("unsupported", "that path is no socket");
    if (!found && (performance.now() - this.#seenAt < vacancyMs || (await silenceAt(socket.driver)))) {
      throw new Refusal("not-found", "the driver has no socket there");
    }
    if (!this.#record.lock.hold()) {
      throw new Refusal("conflict", `another process holds ${quote(this.#record.lock.path)}`);
    }

    // The driver's sidecars dial the same path, and need not be root.
    const access = { mode: Number(driver.mode) & 0o777, uid: Number(driver.uid), gid: Number(driver.gid) };
    if (await this.#file.listen(this.#server.listener, access)) this.#watch();
    if (socket.isAttached) return false;
    if (entryAt(socket.endpoint)?.isSocket()) socket.takeOver();
    else if (!found) socket.restoreLink();
    return socket.isAttached;
  }

  /** Stops the walks and hands the endpoint back, unless kubelet still relies on the proxy. Calls in flight go on. */
  async release(): Promise<boolean> {
    const isOurs = this.socket.isAttached && this.#record.lock.hold();
    if (isOurs && this.#proxy.isReliedOn) return false;
    await this.#proxy.stopWalks();
    const { lease } = this.socket;
    if (isOurs && lease !== undefined) {
      if (this.#proxy.isReliedOn || !this.socket.handBack("daemon", lease)) return false;
      await sleep(lingerMs);
    }
    this.#stopListening();
    return true;
  }

  /** An endpoint that is still attached keeps its record, for the guard. */
  async end(): Promise<void> {
    this.#stopListening();
    await this.#server.end();
    this.#record.clear();
  }

  #stopListening(): void {
    this.#watcher?.close();
    this.#file.close(this.#server.listener);
  }

  #watch(): void {
    const { endpoint } = this.socket;
    this.#watcher?.close();
    try {
      this.#watcher = watch(dirname(endpoint), (event, name) => {
        if (event === "rename" && name === basename(endpoint)) this.#onChange();
      }).on("error", () => {});
    } catch {
      // The node is out of inotify instances. The check of every second is then all there is.
    }
  }
}

// The daemon's hold on one endpoint. attach/driver-socket.ts explains the method.
import type { BigIntStats, FSWatcher } from "node:fs";
import { basename, dirname } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { SocketFile } from "../../../platform/host/socket.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { type DriverSocket, entryAt } from "../../attach/driver-socket.ts";
import type { AttachRecord } from "../../attach/records.ts";
import type { CsiProxy } from "../proxy.ts";
import { AnyMethodServer } from "../server.ts";
import { DriverWatch } from "./driver-watch.ts";
import { silenceAt } from "./front.ts";
import { onNewNames } from "./new-names.ts";

/** For a call whose dial reached the proxy just before the socket was handed back. */
const lingerMs = 500;
/** A restarting driver deletes the endpoint, and would fail to bind if the symlink came back at once. */
const vacancyMs = 3000;
/** A daemon that dies sooner than this after its start must not prolong the lease that its predecessor left. */
const probationMs = 3000;

export class Attachment {
  readonly socket: DriverSocket;
  /** Whether, at the last look, no driver listened. kubelet then reaches nobody. */
  isDriverGone = false;
  readonly #record: AttachRecord;
  readonly #proxy: CsiProxy;
  readonly #file: SocketFile;
  readonly #server: AnyMethodServer;
  readonly #onChange: () => void;
  readonly #driverWatch: DriverWatch;
  #watcher: FSWatcher | undefined;
  readonly #renewsFrom: number;
  #seenAt = performance.now();

  /** `onChange` is called as soon as something replaces the endpoint, or the driver comes or goes. */
  constructor(record: AttachRecord, proxy: CsiProxy, onChange: () => void) {
    this.socket = record.socket;
    this.#record = record;
    this.#proxy = proxy;
    this.#onChange = onChange;
    this.#driverWatch = new DriverWatch(onChange);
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
    const driver = await this.#answeringDriver(found && !socket.isAttached ? socket.endpoint : socket.driver);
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

  /**
   * A driver's sidecars wait for a socket that refuses them, but exit if their first call fails. So the proxy
   * stands only in front of a driver that answers, and the socket of one that is gone is put back at once.
   */
  async #answeringDriver(path: string): Promise<BigIntStats> {
    const driver = entryAt(path);
    if (driver && !driver.isSocket()) throw new Refusal("unsupported", "that path is no socket");
    const presence = driver ? await this.#driverWatch.presenceAt(path, driver.ino) : "gone";
    const { lease } = this.socket;
    this.isDriverGone = presence === "gone";
    if (driver && (presence === "answers" || (presence === "silent" && lease !== undefined))) return driver;
    if (lease !== undefined && this.#record.lock.hold()) this.socket.handBack("daemon", lease);
    this.#watch();
    throw new Refusal("not-found", driver ? "the driver does not answer" : "the driver has no socket there");
  }

  #stopListening(): void {
    this.#driverWatch.close();
    this.#watcher?.close();
    this.#file.close(this.#server.listener);
  }

  #watch(): void {
    const { endpoint } = this.socket;
    this.#watcher?.close();
    this.#watcher = onNewNames(dirname(endpoint), (name) => name === basename(endpoint) && this.#onChange());
  }
}
